apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "ap2serve.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  # A pod that cannot start must not hold up the drain of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "ap2serve.selector" . | nindent 6 }}

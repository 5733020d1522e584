{{- if .Values.autoscaling.enabled }}
{{- with .Values.autoscaling }}
{{- if not (or .queueDepth .cpuPercent) }}
{{- fail "Autoscaling needs autoscaling.queueDepth or autoscaling.cpuPercent above 0." }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "ap2serve.metadata" $ | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "ap2serve.name" $ }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    {{- with .queueDepth }}
    - type: Pods
      pods:
        metric: {name: ap2_queue_depth}
        target: {type: AverageValue, averageValue: {{ quote . }}}
    {{- end }}
    {{- with .cpuPercent }}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ . }}}
    {{- end }}
  # Queue depth is sampled at each scrape, so one reading must not decide.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 30
      policies: [{type: Percent, value: 100, periodSeconds: 30}]
    scaleDown:
      stabilizationWindowSeconds: 300
      policies: [{type: Pods, value: 1, periodSeconds: 60}]
{{- end }}
{{- end }}

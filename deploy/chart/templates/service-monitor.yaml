{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "ap2serve.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "ap2serve.selector" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.monitoring.interval }}
      relabelings:
        - {action: replace, targetLabel: expected_device, replacement: {{ .Values.device }}}
      {{- with .Values.apiKeySecret }}
      authorization:
        credentials: {name: {{ quote . }}, key: scrape-key}
      {{- end }}
{{- end }}

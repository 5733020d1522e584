{{- if .Values.monitoring.enabled }}
{{- $job := include "ap2serve.name" . }}
{{- $selector := printf "job=%q, namespace=%q" $job .Release.Namespace }}
{{- $groups := (.Files.Get "monitoring/alerts.yaml" | fromYaml).groups }}
{{- $thresholds := deepCopy .Values.monitoring.thresholds }}
{{- range $rule := (first $groups).rules }}
  {{- $expr := replace `job="ap2serve"` $selector $rule.expr }}
  {{- if and (hasKey $thresholds $rule.alert) (regexMatch `> [0-9.]+$` $expr) }}
    {{- $expr = regexReplaceAll `[0-9.]+$` $expr (include "ap2serve.text" (get $thresholds $rule.alert)) }}
    {{- $_ := unset $thresholds $rule.alert }}
  {{- end }}
  {{- $_ := set $rule "expr" $expr }}
  {{- $_ := merge $rule.labels (dict "job" $job "namespace" $.Release.Namespace) }}
{{- end }}
{{- with keys $thresholds }}
{{- fail (printf "monitoring.thresholds: %s is not an alert with a threshold. See monitoring/alerts.yaml." (first .)) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "ap2serve.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}

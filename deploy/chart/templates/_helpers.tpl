{{/* Every object's name, and so the `job` label of the metrics. */}}
{{- define "ap2serve.name" -}}
{{- $name := ternary .Release.Name (printf "%s-ap2serve" .Release.Name) (contains "ap2serve" .Release.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "ap2serve.selector" -}}
app.kubernetes.io/name: ap2serve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "ap2serve.metadata" -}}
name: {{ include "ap2serve.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "ap2serve.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* A value as text. Plain printing would turn 1000000 into 1e+06. */}}
{{- define "ap2serve.text" -}}
{{- ternary . (toJson .) (kindIs "string" .) -}}
{{- end -}}

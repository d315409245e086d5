{{- define "trtstack.selector" -}}
app.kubernetes.io/name: trtstack
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "trtstack.metadata" -}}
name: {{ .Release.Name | quote }}
labels:
  {{- include "trtstack.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* As JSON, since Helm's YAML would write a large whole number as a float. */}}
{{- define "trtstack.config" -}}
{{ merge (dict "model" .Values.model) .Values.config | toPrettyJson }}
{{- end }}

apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "trtstack.metadata" . | nindent 2 }}
data:
  serve.json: |
    {{- include "trtstack.config" . | nindent 4 }}

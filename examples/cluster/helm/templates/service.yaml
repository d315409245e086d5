apiVersion: v1
kind: Service
metadata:
  {{- include "trtstack.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "trtstack.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "trtstack.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "trtstack.selector" . | nindent 6 }}

{{- $scaling := .Values.autoscaling }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas exceeds maxReplicas" }}
{{- end }}
{{- if eq $scaling.kind "hpa" }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "trtstack.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ .Release.Name | quote }}}
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  behavior:
    scaleDown: {stabilizationWindowSeconds: {{ $scaling.scaleDownSeconds }}}
  metrics:
    - type: Pods
      pods:
        metric: {name: trtstack_requests_waiting}
        target: {type: AverageValue, averageValue: {{ quote $scaling.waitingRequestsPerReplica }}}
{{- else if eq $scaling.kind "keda" }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "trtstack.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ .Release.Name | quote }}}
  minReplicaCount: {{ $scaling.minReplicas }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: {{ $scaling.scaleDownSeconds }}}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "keda needs autoscaling.prometheusAddress" $scaling.prometheusAddress | quote }}
        query: sum(vllm:num_requests_waiting{namespace="{{ .Release.Namespace }}",pod=~"{{ .Release.Name }}-[a-z0-9]+-[a-z0-9]+"})
        threshold: {{ quote $scaling.waitingRequestsPerReplica }}
{{- end }}

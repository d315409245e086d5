apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "trtstack.metadata" . | nindent 2 }}
spec:
  {{- if eq .Values.autoscaling.kind "none" }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  selector:
    matchLabels:
      {{- include "trtstack.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "trtstack.selector" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "trtstack.config" . | sha256sum | quote }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 20 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The group is the user's own, or the cache folder would count as writable by others.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- range $name := list "imagePullSecrets" "nodeSelector" "tolerations" "runtimeClassName" }}
      {{- with get $.Values $name }}
      {{ $name }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: server
          image: {{ .Values.image | quote }}
          command: [trtstack, serve]
          args:
            - --config=/etc/trtstack/serve.json
            - --host=0.0.0.0
            - --port=8000
            - --drain-timeout={{ .Values.drainSeconds }}
          env:
            - {name: HOME, value: /cache}
            {{- with .Values.apiKeySecret }}
            - name: TRTSTACK_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: keys}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          {{- $gpus := ternary (dict "limits" (dict "nvidia.com/gpu" .Values.gpus)) dict (gt (int .Values.gpus) 0) }}
          resources: {{ merge $gpus .Values.resources | toJson }}
          # The port opens once the engine is loaded. /health then fails if a step fails or hangs.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: {{ div .Values.startupSeconds 5 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 3
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/trtstack, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- if .Values.engines.claimName }}
            - {name: engines, mountPath: /engines, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ .Release.Name | quote }}}
        - name: cache
          {{- with .Values.cache.claimName }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: tmp
          emptyDir: {}
        - name: shm  # for NCCL
          emptyDir: {medium: Memory}
        {{- with .Values.engines.claimName }}
        - name: engines
          persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
        {{- end }}

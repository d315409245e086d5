# Required: an image with trtstack and its `serve` extra, as ../Dockerfile makes.
image: ""
imagePullSecrets: []

# Required: an engine under /engines, or a Hugging Face name that each pod builds at its start.
model: ""
engines:
  # A PersistentVolumeClaim, mounted read-only at /engines. User 10001 must be able to read it.
  claimName: ""
cache:
  # Holds downloads, built engines and the first start's checks. Without one, each pod repeats them.
  claimName: ""

# Any flags of `trtstack serve`, but for the address and --drain-timeout.
config:
  access-log: true
  log-format: json
# A Secret whose entry `keys` has an API key on each line. Without one, any pod can send requests.
apiKeySecret: ""
# More variables, such as HF_TOKEN or TRTSTACK_KV_STORE.
env: []

replicas: 1
# For each pod: the engine's --tp-size, or 0 for a cpu engine.
gpus: 1
resources: {}
nodeSelector: {}
tolerations: []
runtimeClassName: ""

# For loading the engine, or building it.
startupSeconds: 1800
# A pod that is stopped first takes requests for 5 s more, while the Service learns of it. Then
# those that it has accepted get this long.
drainSeconds: 120

autoscaling:
  # none; keda, which asks Prometheus; or hpa, which needs an adapter that gives Kubernetes the
  # pods' trtstack_requests_waiting.
  kind: none
  minReplicas: 1
  maxReplicas: 4
  waitingRequestsPerReplica: 8
  # A start is slow, so replicas go only after this long without need.
  scaleDownSeconds: 600
  # For keda. It must scrape the pods, and label their samples with `namespace` and `pod`.
  prometheusAddress: ""

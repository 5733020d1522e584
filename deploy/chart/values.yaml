# docs/deployment.md explains the chart, and docs/serving.md how to size it.

image:
  # No image is published: build docker/Dockerfile, push it, and name it here.
  repository: ap2serve
  # Default: the chart's appVersion, with -gpu for the device cuda.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# cpu or cuda. values-gpu.yaml sets up the second.
device: cpu

models:
  # Any volume source, such as {persistentVolumeClaim: {claimName: bundles}}. Empty: the built-in model.
  volume: {}
  # The folder of bundles within the volume.
  subPath: ""

# An existing Secret with the entries `keys` (clients' keys, one a line) and `scrape-key` (Prometheus's).
# Your own models need it, or else noAuth.
apiKeySecret: ""
# Serves your own models to whoever reaches the Service, with no key.
noAuth: false

# An existing Secret whose entry `url` is a PostgreSQL URL, for the store of docs/review.md.
# It needs apiKeySecret, or else noAuth. Empty: nothing is stored.
storeSecret: ""

# Flags of `ap2 serve`, without their dashes. The first two fit the memory limit below.
flags:
  max-body-mb: 32
  max-megapixels: 52
  drain-s: 10
  timeout-s: 60

# Further environment variables, as in a container's `env`.
env: []

# The server takes its number of threads from the CPU limit.
resources:
  requests: {cpu: 1, memory: 512Mi}
  limits: {cpu: 1, memory: 3Gi}

# Ignored while autoscaling is on.
replicas: 2

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  # Requests in a pod's queue. Needs the ServiceMonitor and prometheus-adapter. 0 leaves it out.
  queueDepth: 4
  # Of the CPU request. Needs metrics-server. 0 leaves it out.
  cpuPercent: 70

# How many pods a drain of nodes may take at once.
disruptionBudget:
  maxUnavailable: 1

rollingUpdate:
  maxSurge: 1
  maxUnavailable: 0

# How long loading and warming the models may take.
startupTimeoutS: 300

service:
  type: ClusterIP
  port: 8000
  annotations: {}

monitoring:
  # A ServiceMonitor and a PrometheusRule for the Prometheus operator, and a ConfigMap for Grafana's sidecar.
  enabled: false
  # What your Prometheus selects by, such as {release: kube-prometheus-stack}.
  labels: {}
  interval: 15s
  # Replaces the number that ends a rule in monitoring/alerts.yaml, such as {Ap2Slow: 0.1}.
  thresholds: {}
  # Grafana needs the dashboard once, however many releases there are.
  dashboard: true

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
runtimeClassName: ""
# Set runAsUser and runAsGroup to null where the cluster assigns them.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001

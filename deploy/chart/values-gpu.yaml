# helm install ap2serve deploy/chart -f deploy/chart/values-gpu.yaml
# These sizes are a starting point: nothing has been measured on a GPU.
device: cuda

resources:
  requests: {cpu: 4, memory: 4Gi}
  limits: {cpu: 4, memory: 8Gi, nvidia.com/gpu: 1}

tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

autoscaling:
  maxReplicas: 4
  # A GPU is meant to have a batch waiting, and CPU use says little about it.
  queueDepth: 32
  cpuPercent: 0

# A surge would wait for ever where no GPU is spare.
rollingUpdate:
  maxSurge: 0
  maxUnavailable: 1

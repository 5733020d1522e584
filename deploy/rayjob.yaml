# Scores an archive in object storage on a Ray cluster that KubeRay makes for the job. See docs/archive.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: score-archive
spec:
  # Only the head reads the model: name a built-in one, or a bundle in the image or on a volume of the head.
  entrypoint: ap2 predict s3://archive/photos --model fashion-mnist --out s3://archive/scores.parquet --ray auto
  backoffLimit: 2 # a retry gets a new cluster, and resumes from the output
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600 # time to read the summary
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {num-cpus: "0"} # no model runs here, since losing the head ends the attempt
      template:
        spec:
          containers:
            - name: head
              image: &image ap2serve-ray:0.2.0 # your registry's copy
              env: &env
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              envFrom: &credentials
                # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_DEFAULT_REGION and perhaps AWS_ENDPOINT_URL
                - secretRef: {name: archive-storage}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: scorers
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                env: *env
                envFrom: *credentials
                # Each CPU gets a copy of the model. For GPUs, add nvidia.com/gpu and build with the gpu extra.
                resources:
                  requests: {cpu: "4", memory: 8Gi}
                  limits: {cpu: "4", memory: 8Gi}

# A KServe runtime for bundles, and a service that uses it. See docs/deployment.md.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: ap2serve
spec:
  supportedModelFormats:
    - {name: ap2, version: "1", autoSelect: true}
  protocolVersions: [v2]
  containers:
    - name: kserve-container
      image: ap2serve:0.2.0 # your registry's copy; the -gpu image for a GPU
      # The drain and the deadline fit in the 30 s that a pod gets to stop.
      args: [serve, --max-body-mb=32, --max-megapixels=52, --drain-s=5, --timeout-s=20]
      env:
        - {name: AP2_PORT, value: "8080"}
        - {name: AP2_MODELS, value: /mnt/models} # where KServe puts storageUri
        # Where a gateway checks the clients, put {name: AP2_NO_AUTH, value: "1"} in this entry's place.
        - name: AP2_API_KEY
          valueFrom:
            secretKeyRef: {name: ap2serve-keys, key: keys}
      ports:
        - {containerPort: 8080, protocol: TCP}
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 5
        timeoutSeconds: 3
      # The port opens once the models are warm.
      startupProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 150
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        periodSeconds: 15
        timeoutSeconds: 10
        failureThreshold: 4
      resources:
        requests: {cpu: "1", memory: 512Mi}
        limits: {cpu: "1", memory: 3Gi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        readOnlyRootFilesystem: true
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
  volumes:
    - {name: tmp, emptyDir: {}}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: fashion-mnist
spec:
  predictor:
    minReplicas: 2
    maxReplicas: 10
    model:
      runtime: ap2serve
      modelFormat: {name: ap2}
      protocolVersion: v2
      # One version, or a model's folder of versions. The name in /v2/models/NAME is the manifest's.
      storageUri: pvc://bundles/fashion-mnist

{{- $gpu := eq .Values.device "cuda" }}
{{- range $flag, $value := dict "device" "device" "models" "models" "host" "service" "port" "service.port" "api-key" "apiKeySecret" "no-auth" "noAuth" "store" "storeSecret" }}
{{- if hasKey $.Values.flags $flag }}
{{- fail (printf "The chart sets --%s itself. Use the value %s, not flags.%s." $flag $value $flag) }}
{{- end }}
{{- end }}
{{- if and .Values.models.subPath (not .Values.models.volume) }}
{{- fail "models.subPath is set, but not models.volume." }}
{{- end }}
{{- if and .Values.noAuth .Values.apiKeySecret }}
{{- fail "noAuth is set together with apiKeySecret. Leave out one of them." }}
{{- end }}
{{- if and .Values.models.volume (not .Values.apiKeySecret) (not .Values.noAuth) }}
{{- fail "Whoever reaches the Service could use the models in models.volume. Set apiKeySecret, or noAuth: true if that is what you want." }}
{{- end }}
{{- if and .Values.storeSecret (not .Values.apiKeySecret) (not .Values.noAuth) }}
{{- fail "Whoever reaches the Service could see and label the stored images. Set apiKeySecret, or noAuth: true if that is what you want." }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "ap2serve.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "ap2serve.selector" . | nindent 6 }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      {{- toYaml .Values.rollingUpdate | nindent 6 }}
  progressDeadlineSeconds: {{ add .Values.startupTimeoutS 600 }}
  template:
    metadata:
      labels:
        {{- toYaml (merge (include "ap2serve.selector" . | fromYaml) .Values.podLabels) | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      # A Service named ap2 would otherwise set AP2_PORT to an address.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add (index .Values.flags "drain-s") (ceil (index .Values.flags "timeout-s")) 5 }}
      securityContext:
        {{- toYaml (merge (deepCopy .Values.podSecurityContext) (dict "seccompProfile" (dict "type" "RuntimeDefault"))) | nindent 8 }}
      containers:
        - name: server
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default (print .Chart.AppVersion (ternary "-gpu" "" $gpu)) }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            {{- if .Values.noAuth }}
            - --no-auth
            {{- end }}
            {{- range $flag, $value := .Values.flags }}
            - {{ printf "--%s=%s" $flag (include "ap2serve.text" $value) | quote }}
            {{- end }}
          env:
            {{- $own := list }}
            {{- range .Values.env }}{{ $own = append $own .name }}{{ end }}
            {{- if not (has "AP2_DEVICE" $own) }}
            - {name: AP2_DEVICE, value: {{ .Values.device }}}
            {{- end }}
            {{- with .Values.models.subPath }}
            # Not the mount's own subPath, which would not follow a link that is pointed elsewhere.
            - {name: AP2_MODELS, value: {{ print "/models/" . | quote }}}
            {{- end }}
            {{- with .Values.apiKeySecret }}
            - {name: AP2_API_KEY_FILE, value: /keys/keys}
            - name: AP2_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: scrape-key}
            {{- end }}
            {{- with .Values.storeSecret }}
            - name: AP2_STORE
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: url}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          # The port opens once the models are warm.
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div .Values.startupTimeoutS 2 }}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 3
          # Patient, because killing a pod that is only busy overloads the others.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.models.volume }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- if .Values.apiKeySecret }}
            - {name: keys, mountPath: /keys, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with .Values.models.volume }}
        - name: models
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- with .Values.apiKeySecret }}
        - name: keys
          secret:
            secretName: {{ quote . }}
            items: [{key: keys, path: keys}]
        {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "ap2serve.selector" . | nindent 14 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $field := list "affinity" "nodeSelector" "runtimeClassName" "tolerations" }}
      {{- with index $.Values $field }}
      {{- toYaml (dict $field .) | nindent 6 }}
      {{- end }}
      {{- end }}

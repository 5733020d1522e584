# Compose uses these rules as they are. The chart narrows job="ap2serve" to its release, and can replace
# the number that ends a rule. docs/serving.md says what to do about each alert.
groups:
  - name: ap2serve
    rules:
      - alert: Ap2Down
        expr: absent(up{job="ap2serve"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica answers Prometheus.

      - alert: Ap2Errors
        expr: |-
          sum(rate(ap2_errors_total{job="ap2serve", code=~"internal_error|deadline_exceeded|gpu_out_of_memory"}[5m]))
          / sum(rate(ap2_requests_total{job="ap2serve", route=~"/predict|/v2/models/.+/infer"}[5m]))
          > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail or pass their deadline."

      - alert: Ap2Shedding
        expr: |-
          sum(rate(ap2_errors_total{job="ap2serve", code="overloaded"}[5m]))
          / sum(rate(ap2_requests_total{job="ap2serve", route=~"/predict|/v2/models/.+/infer"}[5m]))
          > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are refused for lack of room."

      # mc-N is left out: its time is the client's choice.
      - alert: Ap2Slow
        expr: |-
          histogram_quantile(0.99,
            sum by (le, model) (rate(ap2_request_seconds_bucket{job="ap2serve", method!="mc"}[5m])))
          > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "1 in 100 requests to {{ $labels.model }} takes over {{ $value | humanizeDuration }}."

      # expected_device is a label of the scrape target. The chart's ServiceMonitor sets it.
      - alert: Ap2WrongDevice
        expr: |-
          max by (instance, device, expected_device) (
            ap2_model_info{job="ap2serve", expected_device="cuda", device!="cuda"} == 1
            or ap2_model_info{job="ap2serve", expected_device="cpu", device!="cpu"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} runs on {{ $labels.device }}, not on {{ $labels.expected_device }}."

      - alert: Ap2NoNativeKernels
        expr: max by (model) (ap2_model_info{job="ap2serve", device="cpu", kernels="onnx-functions"} == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} runs on the slower ONNX functions."

      - alert: Ap2NoGpuKernels
        expr: max by (model) (ap2_model_info{job="ap2serve", device="cuda", kernels="onnx-functions"} == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has no CUDA kernels, so ap2 launches about ten times as many kernels as a plain pass."

      # A bundle is refused for as long as it is being copied.
      - alert: Ap2BundleRefused
        expr: max(ap2_refused_bundles{job="ap2serve"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Bundles that do not load: {{ $value }}. /models gives the cause."

      # 1% of familiar images are flagged by design. Among 200, chance flags over 5% once in 100,000 times.
      - alert: Ap2UnfamiliarImages
        expr: |-
          sum by (model) (increase(ap2_unfamiliar_images_total{job="ap2serve"}[30m]))
          / (sum by (model) (increase(ap2_images_total{job="ap2serve"}[30m])) >= 200)
          > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the images sent to {{ $labels.model }} are unfamiliar."

      # Each replica counts by its traffic, so an idle one's old estimate does not.
      - alert: Ap2AccuracyDrop
        expr: |-
          sum by (model) (
            (ap2_baseline_accuracy{job="ap2serve"} - ap2_estimated_accuracy{job="ap2serve"})
            * rate(ap2_images_total{job="ap2serve"}[30m]))
          / sum by (model) (
            rate(ap2_images_total{job="ap2serve"}[30m]) and ap2_estimated_accuracy{job="ap2serve"})
          > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} is estimated to get {{ $value | humanizePercentage }} more of its images wrong."

      # These three need POST /feedback. Their value is the excess of misses, in standard deviations of chance.
      - alert: Ap2MaxErrorBroken
        expr: |-
          (sum by (model) (increase(ap2_promise_misses_total{job="ap2serve", promise="max_error"}[1d]))
            - sum by (model) (increase(ap2_promise_allowed_misses_total{job="ap2serve", promise="max_error"}[1d])))
          / sqrt(1 + sum by (model) (increase(ap2_promise_allowed_misses_total{job="ap2serve", promise="max_error"}[1d])))
          > 3
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "More of the images that {{ $labels.model }} accepts are wrong than max_error allows."

      - alert: Ap2MaxMissBroken
        expr: |-
          (sum by (model, class) (increase(ap2_promise_misses_total{job="ap2serve", promise="max_miss"}[1d]))
            - sum by (model, class) (increase(ap2_promise_allowed_misses_total{job="ap2serve", promise="max_miss"}[1d])))
          / sqrt(1 + sum by (model, class) (increase(ap2_promise_allowed_misses_total{job="ap2serve", promise="max_miss"}[1d])))
          > 3
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.model }} accepts more of {{ or $labels.class "a class" }} under another label than max_miss allows.'

      # Coverage is promised on average over calibrations, so the server tolerates more misses than it allows.
      # Each class is tested again and again, which takes a higher bar.
      - alert: Ap2CoverageBroken
        expr: |-
          (sum by (model, promise, class) (increase(ap2_promise_misses_total{job="ap2serve", promise=~"coverage.*"}[1d]))
            - sum by (model, promise, class) (increase(ap2_promise_tolerated_misses_total{job="ap2serve"}[1d])))
          / sqrt(1 + sum by (model, promise, class) (increase(ap2_promise_tolerated_misses_total{job="ap2serve"}[1d])))
          > 4
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'The sets of {{ $labels.model }} miss {{ or $labels.class "the true class" }} too often.'

      # These four need --store.
      - alert: Ap2AcceptanceStopped
        expr: max by (model, version) (ap2_acceptance_stopped{job="ap2serve"}) == 1
        labels: {severity: critical}
        annotations:
          summary: "Audits have stopped version {{ $labels.version }} of {{ $labels.model }}. It sends everything to review."

      # Only a model that is in service has the second gauge.
      - alert: Ap2PromiseUnchecked
        expr: |-
          max by (model) (ap2_audit_wait_seconds{job="ap2serve"} and on (model) ap2_acceptance_stopped{job="ap2serve"})
          > 86400
        labels: {severity: warning}
        annotations:
          summary: "The promise of {{ $labels.model }} is unchecked: an audit has had no label for {{ $value | humanizeDuration }}."

      - alert: Ap2StoreDown
        expr: min(ap2_store_up{job="ap2serve"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The store is down or its disk is full. The server's log has the cause.

      - alert: Ap2StoreDropping
        expr: sum by (cause) (increase(ap2_store_dropped_images_total{job="ap2serve", cause!="age"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Images that need a person are being dropped: {{ $labels.cause }}."

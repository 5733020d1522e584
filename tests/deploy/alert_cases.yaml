# For `promtool test rules`. Series have one sample a minute: `0+60x30` rises by one a second for 30 minutes.
rule_files: [../../deploy/chart/monitoring/alerts.yaml]

tests:
  - name: down only when no replica is left
    interval: 1m
    input_series:
      - {series: 'up{job="ap2serve", instance="a"}', values: 0x20}
      - {series: 'up{job="ap2serve", instance="b"}', values: 1x10 0x9}
      - {series: 'up{job="other"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 12m, alertname: Ap2Down}
      - eval_time: 14m
        alertname: Ap2Down
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No replica answers Prometheus.}

  - name: our errors count and clients' do not, and probes do not dilute them
    interval: 1m
    input_series:
      - {series: 'ap2_requests_total{job="ap2serve", route="/predict"}', values: 0+600x40}
      - {series: 'ap2_requests_total{job="ap2serve", route="/v2/models/{model}/infer"}', values: 0+400x40}
      - {series: 'ap2_requests_total{job="ap2serve", route="/readyz"}', values: 0+9000x40}
      - {series: 'ap2_errors_total{job="ap2serve", code="invalid_image"}', values: 0+300x40}
      - {series: 'ap2_errors_total{job="ap2serve", code="internal_error"}', values: 0+3x40}
      - {series: 'ap2_errors_total{job="ap2serve", code="gpu_out_of_memory"}', values: 0+2x40}
      - {series: 'ap2_errors_total{job="ap2serve", code="deadline_exceeded"}', values: 0x20 15+15x19}
      - {series: 'ap2_errors_total{job="ap2serve", code="overloaded"}', values: 0+5x20 150+50x19}
    alert_rule_test:
      - {eval_time: 20m, alertname: Ap2Errors}
      - {eval_time: 20m, alertname: Ap2Shedding}
      - {eval_time: 24m, alertname: Ap2Shedding}
      - eval_time: 35m
        alertname: Ap2Errors
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: 2% of requests fail or pass their deadline.}
      - eval_time: 35m
        alertname: Ap2Shedding
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: 5% of requests are refused for lack of room.}

  - name: an idle server raises nothing
    interval: 1m
    input_series:
      - {series: 'ap2_requests_total{job="ap2serve", route="/predict"}', values: 9x60}
      - {series: 'ap2_errors_total{job="ap2serve", code="internal_error"}', values: 9x60}
      - {series: 'ap2_errors_total{job="ap2serve", code="overloaded"}', values: 9x60}
      - {series: 'ap2_request_seconds_bucket{job="ap2serve", model="a", method="ap2", le="1"}', values: 0x60}
      - {series: 'ap2_request_seconds_bucket{job="ap2serve", model="a", method="ap2", le="+Inf"}', values: 9x60}
    alert_rule_test:
      - {eval_time: 60m, alertname: Ap2Errors}
      - {eval_time: 60m, alertname: Ap2Shedding}
      - {eval_time: 60m, alertname: Ap2Slow}

  - name: slow passes count and slow sampling does not
    interval: 1m
    input_series:
      - {series: 'ap2_request_seconds_bucket{job="ap2serve", model="a", method="ap2", le="0.5"}', values: 0+98x30}
      - {series: 'ap2_request_seconds_bucket{job="ap2serve", model="a", method="ap2", le="1"}', values: 0+100x30}
      - {series: 'ap2_request_seconds_bucket{job="ap2serve", model="a", method="ap2", le="+Inf"}', values: 0+100x30}
      - {series: 'ap2_request_seconds_bucket{job="ap2serve", model="b", method="mc", le="0.5"}', values: 0x30}
      - {series: 'ap2_request_seconds_bucket{job="ap2serve", model="b", method="mc", le="1"}', values: 0+100x30}
      - {series: 'ap2_request_seconds_bucket{job="ap2serve", model="b", method="mc", le="+Inf"}', values: 0+100x30}
    alert_rule_test:
      - {eval_time: 8m, alertname: Ap2Slow}
      - eval_time: 20m
        alertname: Ap2Slow
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations: {summary: 1 in 100 requests to a takes over 750ms.}

  - name: devices and kernels, of loaded models only
    interval: 1m
    input_series:
      - series: 'ap2_model_info{job="ap2serve", instance="a", model="a", expected_device="cuda", device="cpu", kernels="onnx-functions"}'
        values: 1x10 0x9
      - series: 'ap2_model_info{job="ap2serve", instance="b", model="b", expected_device="cuda", device="cuda", kernels="onnx-functions"}'
        values: 1x20
      - series: 'ap2_model_info{job="ap2serve", instance="c", model="c", expected_device="cpu", device="cpu", kernels="avx2"}'
        values: 1x20
      - series: 'ap2_model_info{job="ap2serve", instance="d", model="d", device="cpu", kernels="avx2"}'
        values: 1x20
      - series: 'ap2_model_info{job="ap2serve", instance="e", model="e", expected_device="cuda", device="cuda", kernels="cuda"}'
        values: 1x20
    alert_rule_test:
      - eval_time: 8m
        alertname: Ap2WrongDevice
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, device: cpu, expected_device: cuda}
            exp_annotations: {summary: "a runs on cpu, not on cuda."}
      - eval_time: 8m
        alertname: Ap2NoNativeKernels
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations: {summary: a runs on the slower ONNX functions.}
      - {eval_time: 4m, alertname: Ap2NoGpuKernels}
      - eval_time: 8m
        alertname: Ap2NoGpuKernels
        exp_alerts:
          - exp_labels: {severity: warning, model: b}
            exp_annotations: {summary: "b has no CUDA kernels, so ap2 launches about ten times as many kernels as a plain pass."}
      - {eval_time: 12m, alertname: Ap2WrongDevice}
      - {eval_time: 12m, alertname: Ap2NoNativeKernels}

  - name: a bundle that stays refused, not one being copied
    interval: 1m
    input_series:
      - {series: 'ap2_refused_bundles{job="ap2serve"}', values: 1x4 0x4 2x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: Ap2BundleRefused}
      - eval_time: 25m
        alertname: Ap2BundleRefused
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Bundles that do not load: 2. /models gives the cause."}

  - name: a rising share of unfamiliar images, given enough images
    interval: 1m
    input_series:
      - {series: 'ap2_images_total{job="ap2serve", model="busy"}', values: 0+100x120}
      - {series: 'ap2_unfamiliar_images_total{job="ap2serve", model="busy"}', values: 0+1x60 80+20x59}
      - {series: 'ap2_images_total{job="ap2serve", model="quiet"}', values: 0+2x120}
      - {series: 'ap2_unfamiliar_images_total{job="ap2serve", model="quiet"}', values: 0+1x120}
    alert_rule_test:
      - {eval_time: 60m, alertname: Ap2UnfamiliarImages}
      - eval_time: 100m
        alertname: Ap2UnfamiliarImages
        exp_alerts:
          - exp_labels: {severity: warning, model: busy}
            exp_annotations: {summary: 20% of the images sent to busy are unfamiliar.}

  - name: errors among accepted images count over all replicas, and chance raises nothing
    interval: 1m
    input_series:
      - {series: 'ap2_promise_misses_total{job="ap2serve", model="broken", promise="max_error", instance="a"}', values: 0x9 14x30}
      - {series: 'ap2_promise_allowed_misses_total{job="ap2serve", model="broken", promise="max_error", instance="a"}', values: 0x9 5x30}
      - {series: 'ap2_promise_misses_total{job="ap2serve", model="broken", promise="max_error", instance="b"}', values: 0x9 9x30}
      - {series: 'ap2_promise_allowed_misses_total{job="ap2serve", model="broken", promise="max_error", instance="b"}', values: 0x9 5x30}
      - {series: 'ap2_promise_misses_total{job="ap2serve", model="unlucky", promise="max_error"}', values: 0x9 16x30}
      - {series: 'ap2_promise_allowed_misses_total{job="ap2serve", model="unlucky", promise="max_error"}', values: 0x9 10x30}
      - {series: 'ap2_promise_misses_total{job="ap2serve", model="few", promise="max_error"}', values: 0x9 2x30}
      - {series: 'ap2_promise_allowed_misses_total{job="ap2serve", model="few", promise="max_error"}', values: 0x9 0.04x30}
      - {series: 'ap2_promise_misses_total{job="ap2serve", model="silent", promise="max_error"}', values: 0x40}
      - {series: 'ap2_promise_allowed_misses_total{job="ap2serve", model="silent", promise="max_error"}', values: 0x40}
    alert_rule_test:
      - {eval_time: 9m, alertname: Ap2MaxErrorBroken}
      - {eval_time: 30m, alertname: Ap2CoverageBroken}
      - eval_time: 30m
        alertname: Ap2MaxErrorBroken
        exp_alerts:
          - exp_labels: {severity: critical, model: broken}
            exp_annotations: {summary: More of the images that broken accepts are wrong than max_error allows.}

  - name: each class's misses are judged alone, and are no fault of the sets
    interval: 1m
    input_series:
      - {series: 'ap2_promise_misses_total{job="ap2serve", model="tiles", promise="max_miss", class="crack"}', values: 0x9 23x30}
      - {series: 'ap2_promise_allowed_misses_total{job="ap2serve", model="tiles", promise="max_miss", class="crack"}', values: 0x9 5x30}
      - {series: 'ap2_promise_tolerated_misses_total{job="ap2serve", model="tiles", promise="max_miss", class="crack"}', values: 0x9 5x30}
      - {series: 'ap2_promise_misses_total{job="ap2serve", model="tiles", promise="max_miss", class="fray"}', values: 0x9 56x30}
      - {series: 'ap2_promise_allowed_misses_total{job="ap2serve", model="tiles", promise="max_miss", class="fray"}', values: 0x9 50x30}
    alert_rule_test:
      - {eval_time: 30m, alertname: Ap2MaxErrorBroken}
      - {eval_time: 30m, alertname: Ap2CoverageBroken}
      - {eval_time: 9m, alertname: Ap2MaxMissBroken}
      - eval_time: 30m
        alertname: Ap2MaxMissBroken
        exp_alerts:
          - exp_labels: {severity: critical, model: tiles, class: crack}
            exp_annotations: {summary: tiles accepts more of crack under another label than max_miss allows.}

  - name: sets are judged as they were promised, on average or for each class
    interval: 1m
    input_series:
      - {series: 'ap2_promise_misses_total{job="ap2serve", model="broken", promise="coverage"}', values: 0+10x40}
      - {series: 'ap2_promise_tolerated_misses_total{job="ap2serve", model="broken", promise="coverage"}', values: 0+5x40}
      - {series: 'ap2_promise_misses_total{job="ap2serve", model="sound", promise="coverage"}', values: 0+600x40}
      - {series: 'ap2_promise_allowed_misses_total{job="ap2serve", model="sound", promise="coverage"}', values: 0+250x40}
      - {series: 'ap2_promise_tolerated_misses_total{job="ap2serve", model="sound", promise="coverage"}', values: 0+750x40}
      - {series: 'ap2_promise_misses_total{job="ap2serve", model="sound", promise="coverage_per_class", class="Shirt"}', values: 0+4x40}
      - {series: 'ap2_promise_tolerated_misses_total{job="ap2serve", model="sound", promise="coverage_per_class", class="Shirt"}', values: 0+2x40}
      - {series: 'ap2_promise_misses_total{job="ap2serve", model="sound", promise="coverage_per_class", class="Bag"}', values: 0x40}
      - {series: 'ap2_promise_tolerated_misses_total{job="ap2serve", model="sound", promise="coverage_per_class", class="Bag"}', values: 0+9x40}
    alert_rule_test:
      - {eval_time: 30m, alertname: Ap2MaxErrorBroken}
      - eval_time: 30m
        alertname: Ap2CoverageBroken
        exp_alerts:
          - exp_labels: {severity: warning, model: broken, promise: coverage}
            exp_annotations: {summary: The sets of broken miss the true class too often.}
          - exp_labels: {severity: warning, model: sound, promise: coverage_per_class, class: Shirt}
            exp_annotations: {summary: The sets of sound miss Shirt too often.}

  - name: a drop in estimated accuracy, weighted by each replica's traffic
    interval: 1m
    input_series:
      # Two replicas lose 20 and 10 points, and a third has no estimate yet.
      - {series: 'ap2_images_total{job="ap2serve", instance="a", model="blurred"}', values: 1000+100x120}
      - {series: 'ap2_estimated_accuracy{job="ap2serve", instance="a", model="blurred"}', values: 0.9x60 0.7x59}
      - {series: 'ap2_baseline_accuracy{job="ap2serve", instance="a", model="blurred"}', values: 0.9x120}
      - {series: 'ap2_images_total{job="ap2serve", instance="b", model="blurred"}', values: 1000+300x120}
      - {series: 'ap2_estimated_accuracy{job="ap2serve", instance="b", model="blurred"}', values: 0.9x60 0.8x59}
      - {series: 'ap2_baseline_accuracy{job="ap2serve", instance="b", model="blurred"}', values: 0.9x120}
      - {series: 'ap2_images_total{job="ap2serve", instance="new", model="blurred"}', values: 1000+400x120}
      # Traffic of a hard class lowers the baseline too.
      - {series: 'ap2_images_total{job="ap2serve", instance="a", model="shirts"}', values: 1000+100x120}
      - {series: 'ap2_estimated_accuracy{job="ap2serve", instance="a", model="shirts"}', values: 0.79x120}
      - {series: 'ap2_baseline_accuracy{job="ap2serve", instance="a", model="shirts"}', values: 0.8x120}
      # A replica that gets no images keeps its last estimate.
      - {series: 'ap2_images_total{job="ap2serve", instance="a", model="idle"}', values: 1000+0x120}
      - {series: 'ap2_estimated_accuracy{job="ap2serve", instance="a", model="idle"}', values: 0.2x120}
      - {series: 'ap2_baseline_accuracy{job="ap2serve", instance="a", model="idle"}', values: 0.9x120}
      - {series: 'ap2_images_total{job="ap2serve", instance="b", model="idle"}', values: 1000+100x120}
      - {series: 'ap2_estimated_accuracy{job="ap2serve", instance="b", model="idle"}', values: 0.9x120}
      - {series: 'ap2_baseline_accuracy{job="ap2serve", instance="b", model="idle"}', values: 0.9x120}
      - {series: 'ap2_images_total{job="ap2serve", instance="a", model="stopped"}', values: 1000+0x120}
      - {series: 'ap2_estimated_accuracy{job="ap2serve", instance="a", model="stopped"}', values: 0.2x120}
      - {series: 'ap2_baseline_accuracy{job="ap2serve", instance="a", model="stopped"}', values: 0.9x120}
    alert_rule_test:
      - {eval_time: 70m, alertname: Ap2AccuracyDrop}
      - eval_time: 80m
        alertname: Ap2AccuracyDrop
        exp_alerts:
          - exp_labels: {severity: warning, model: blurred}
            exp_annotations: {summary: blurred is estimated to get 12.5% more of its images wrong.}

  - name: a store's faults, and none for a model that has left service or for old images
    interval: 1m
    input_series:
      - {series: 'ap2_acceptance_stopped{job="ap2serve", model="shop", version="2"}', values: 0x10 1x9}
      - {series: 'ap2_audit_wait_seconds{job="ap2serve", model="shop"}', values: 80000x10 90000x9}
      - {series: 'ap2_audit_wait_seconds{job="ap2serve", model="gone"}', values: 90000x20}
      - {series: 'ap2_store_up{job="ap2serve", instance="a"}', values: 1x20}
      - {series: 'ap2_store_up{job="ap2serve", instance="b"}', values: 1x8 0 1 0x9}
      - {series: 'ap2_store_dropped_images_total{job="ap2serve", cause="age"}', values: 0+9x20}
      - {series: 'ap2_store_dropped_images_total{job="ap2serve", cause="size"}', values: 0x10 1x9}
    alert_rule_test:
      - {eval_time: 9m, alertname: Ap2AcceptanceStopped}
      - {eval_time: 9m, alertname: Ap2PromiseUnchecked}
      - {eval_time: 9m, alertname: Ap2StoreDown}
      - {eval_time: 9m, alertname: Ap2StoreDropping}
      - eval_time: 15m
        alertname: Ap2AcceptanceStopped
        exp_alerts:
          - exp_labels: {severity: critical, model: shop, version: "2"}
            exp_annotations: {summary: Audits have stopped version 2 of shop. It sends everything to review.}
      - eval_time: 15m
        alertname: Ap2PromiseUnchecked
        exp_alerts:
          - exp_labels: {severity: warning, model: shop}
            exp_annotations: {summary: "The promise of shop is unchecked: an audit has had no label for 1d 1h 0m 0s."}
      - eval_time: 15m
        alertname: Ap2StoreDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: The store is down or its disk is full. The server's log has the cause.}
      - eval_time: 15m
        alertname: Ap2StoreDropping
        exp_alerts:
          - exp_labels: {severity: warning, cause: size}
            exp_annotations: {summary: "Images that need a person are being dropped: size."}

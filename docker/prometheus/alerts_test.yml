# promtool test rules docker/prometheus/alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: no alert fires for client errors, disconnects or moderate load
    interval: 1m
    input_series:
      - { series: 'up{job="yolod", instance="a"}', values: 1x20 }
      - { series: 'yolod_requests_total{instance="a", route="/v1/detect", code="200"}', values: 0+1000x20 }
      - { series: 'yolod_requests_total{instance="a", route="/v1/detect", code="415"}', values: 0+500x20 }
      - { series: 'yolod_requests_total{instance="a", route="/v1/detect", code="500"}', values: 0+1x20 }
      - { series: 'yolod_dropped_total{instance="a", reason="disconnect"}', values: 0+500x20 }
      - { series: 'yolod_request_duration_seconds_bucket{instance="a", route="/v1/detect", le="0.5"}', values: 0+1000x20 }
      - { series: 'yolod_request_duration_seconds_bucket{instance="a", route="/v1/detect", le="+Inf"}', values: 0+1000x20 }
      - { series: 'yolod_process_restarts_total{instance="a", role="engine"}', values: 3x20 }
      - { series: 'yolod_engine_busy_seconds_total{instance="a", device="cuda:0"}', values: 0+45x20 }
      - { series: 'yolod_engine_busy_seconds_total{instance="a", device="cuda:1"}', values: 0+45x20 }
      - { series: 'yolod_gpu_memory_bytes{instance="a", device="cuda:0"}', values: 90x20 }
      - { series: 'yolod_gpu_memory_total_bytes{instance="a", device="cuda:0"}', values: 100x20 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 20m, exp_samples: [] }

  - name: YolodDown fires after one minute
    interval: 1m
    input_series:
      - { series: 'up{job="yolod", instance="a"}', values: 1 1 0 0 0 }
    alert_rule_test:
      - { alertname: YolodDown, eval_time: 2m, exp_alerts: [] }
      - alertname: YolodDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical, job: yolod, instance: a }
            exp_annotations: { summary: A yolod server cannot be scraped. }

  - name: the error, shedding and latency alerts fire only for the affected instance
    interval: 1m
    input_series:
      - { series: 'yolod_requests_total{instance="a", route="/v1/detect", code="200"}', values: 0+100x20 }
      - { series: 'yolod_requests_total{instance="a", route="/v1/detect", code="504"}', values: 0+5x20 }
      - { series: 'yolod_requests_total{instance="a", route="/healthz", code="200"}', values: 0+9000x20 }
      - { series: 'yolod_requests_total{instance="b", route="/v1/detect", code="200"}', values: 0+100x20 }
      - { series: 'yolod_requests_total{instance="b", route="/v1/detect", code="503"}', values: 0+50x20 }
      - { series: 'yolod_dropped_total{instance="b", reason="queue_full"}', values: 0+50x20 }
      - { series: 'yolod_request_duration_seconds_bucket{instance="c", route="/v1/detect", le="1.0"}', values: 0+90x20 }
      - { series: 'yolod_request_duration_seconds_bucket{instance="c", route="/v1/detect", le="2.0"}', values: 0+100x20 }
      - { series: 'yolod_request_duration_seconds_bucket{instance="c", route="/v1/detect", le="+Inf"}', values: 0+100x20 }
    alert_rule_test:
      - alertname: YolodErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations: { summary: Over 1% of requests fail or time out. }
      - alertname: YolodShedding
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: b }
            exp_annotations: { summary: Over 1% of requests are rejected for lack of capacity. }
      - alertname: YolodSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: c }
            exp_annotations: { summary: The 99th percentile of one-image requests is over a second. }

  - name: YolodRestarted fires for one restart, and resolves after 15 minutes
    interval: 1m
    input_series:
      - { series: 'yolod_process_restarts_total{instance="a", role="engine"}', values: 0x4 1x20 }
      - { series: 'yolod_process_restarts_total{instance="a", role="worker"}', values: 0x25 }
    alert_rule_test:
      - alertname: YolodRestarted
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, role: engine }
            exp_annotations: { summary: "A yolod engine process crashed or hung, and was restarted." }
      - { alertname: YolodRestarted, eval_time: 22m, exp_alerts: [] }

  - name: the saturation and memory alerts fire only for the affected device
    interval: 1m
    input_series:
      - { series: 'yolod_engine_busy_seconds_total{instance="a", device="cuda:0"}', values: 0+58x25 }
      - { series: 'yolod_engine_busy_seconds_total{instance="a", device="cuda:1"}', values: 0+6x25 }
      - { series: 'yolod_gpu_memory_bytes{instance="a", device="cuda:0"}', values: 10x25 }
      - { series: 'yolod_gpu_memory_bytes{instance="a", device="cuda:1"}', values: 97x25 }
      - { series: 'yolod_gpu_memory_total_bytes{instance="a", device="cuda:0"}', values: 100x25 }
      - { series: 'yolod_gpu_memory_total_bytes{instance="a", device="cuda:1"}', values: 100x25 }
    alert_rule_test:
      - { alertname: YolodSaturated, eval_time: 10m, exp_alerts: [] }
      - alertname: YolodSaturated
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, device: "cuda:0" }
            exp_annotations: { summary: "The engine on cuda:0 is over 90% busy." }
      - alertname: YolodGpuMemoryLow
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, device: "cuda:1" }
            exp_annotations: { summary: "Over 95% of the memory of cuda:1 is in use." }

  - name: a failed reload alerts until one succeeds
    interval: 1m
    input_series:
      - { series: 'yolod_reload_failed{instance="a", target="pets"}', values: 0 1 1 0 }
    alert_rule_test:
      - alertname: YolodReloadFailed
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, target: pets }
            exp_annotations: { summary: "pets could not be reloaded; its previous version is in use." }
      - { alertname: YolodReloadFailed, eval_time: 3m, exp_alerts: [] }

groups:
  - name: yolod
    rules:
      - alert: YolodDown
        expr: up{job="yolod"} == 0 or absent(up{job="yolod"})
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: A yolod server cannot be scraped.

      # 503 is load shedding, which has its own alert.
      - alert: YolodErrors
        expr: |
          sum by (instance) (rate(yolod_requests_total{route=~"/v1/.+|/hf/.+", code=~"5..", code!="503"}[5m]))
            / sum by (instance) (rate(yolod_requests_total{route=~"/v1/.+|/hf/.+"}[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Over 1% of requests fail or time out.

      - alert: YolodSlow
        expr: |
          histogram_quantile(0.99,
            sum by (instance, le) (rate(yolod_request_duration_seconds_bucket{route=~"/v1/(detect|vision/detection|vision/custom/.+)|/hf/.+"}[5m]))
          ) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The 99th percentile of one-image requests is over a second.

      - alert: YolodShedding
        expr: |
          sum by (instance) (rate(yolod_dropped_total{reason=~"queue_full|upload_memory"}[5m]))
            / sum by (instance) (rate(yolod_requests_total{route=~"/v1/.+|/hf/.+"}[5m])) > 0.01
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Over 1% of requests are rejected for lack of capacity.

      # This also covers the 503s of a dead engine, which neither rate alert counts.
      - alert: YolodRestarted
        expr: sum by (instance, role) (increase(yolod_process_restarts_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: A yolod {{ $labels.role }} process crashed or hung, and was restarted.

      - alert: YolodReloadFailed
        expr: max by (instance, target) (yolod_reload_failed) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.target }} could not be reloaded; its previous version is in use."

      - alert: YolodSaturated
        expr: sum by (instance, device) (rate(yolod_engine_busy_seconds_total[5m])) > 0.9
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The engine on {{ $labels.device }} is over 90% busy.

      - alert: YolodGpuMemoryLow
        expr: |
          max by (instance, device) (yolod_gpu_memory_bytes / yolod_gpu_memory_total_bytes) > 0.95
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Over 95% of the memory of {{ $labels.device }} is in use.

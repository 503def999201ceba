# Helm values for prometheus-adapter, which exposes the queue depth to the autoscaler.
rules:
  custom:
    - seriesQuery: yolod_queue_depth{namespace!="", pod!=""}
      resources:
        overrides:
          namespace: { resource: namespace }
          pod: { resource: pod }
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))

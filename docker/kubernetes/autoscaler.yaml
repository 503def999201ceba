# Needs Prometheus and prometheus-adapter, with the rule in adapter-values.yaml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: yolod
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: yolod }
  minReplicas: 2
  maxReplicas: 8
  metrics:
    # Queue depth rises whether the bottleneck is the GPU or the HTTP workers.
    - type: Pods
      pods:
        metric: { name: yolod_queue_depth }
        target: { type: AverageValue, averageValue: "32" }

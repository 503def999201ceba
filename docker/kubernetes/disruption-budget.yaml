apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: yolod
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: yolod }

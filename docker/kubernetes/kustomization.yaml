apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, disruption-budget.yaml, autoscaler.yaml]
labels:
  - pairs: { app.kubernetes.io/name: yolod }
    includeSelectors: true
images:
  - { name: yolod, newName: yolod, newTag: 0.1.0 } # point this at your registry

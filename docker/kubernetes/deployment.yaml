apiVersion: apps/v1
kind: Deployment
metadata:
  name: yolod
spec:
  # The autoscaler owns the number of replicas.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 } # a surge would wait for a spare GPU
  template:
    metadata:
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      # A Service named yolod would otherwise inject YOLOD_PORT=tcp://..., which is not a port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 80 # the drain delay, plus twice --timeout
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: yolod }
      containers:
        - name: yolod
          image: yolod
          ports:
            - { name: http, containerPort: 8000 }
          env:
            - { name: YOLOD_DRAIN_DELAY, value: "10" }
            - name: YOLOD_API_KEY
              valueFrom:
                secretKeyRef: { name: yolod, key: api-key, optional: true }
          resources:
            # --workers auto is sized from the CPU limit; without one, it uses the node's core count.
            requests: { cpu: "6", memory: 6Gi }
            limits: { cpu: "6", memory: 12Gi, nvidia.com/gpu: 1 }
          startupProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }

apiVersion: v1
kind: Service
metadata:
  name: yolod
spec:
  ports:
    - { name: http, port: 80, targetPort: http }

apiVersion: 1
providers:
  - name: yolod
    type: file
    options: { path: /etc/grafana/provisioning/dashboards }

apiVersion: 1
providers:
  - name: crossmix
    type: file
    disableDeletion: true
    options: {path: /etc/grafana/dashboards}

apiVersion: 1
providers:
  - name: ap2serve
    type: file
    options: {path: /etc/grafana/dashboards}

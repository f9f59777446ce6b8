apiVersion: 1
providers:
  - name: relgraph
    type: file
    options: {path: /dashboards}

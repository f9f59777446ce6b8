# The demo's store and traffic, monitored by Prometheus and Grafana. Every port is published on loopback only.
name: relgraph

x-hardened: &hardened
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-relgraph: &relgraph
  <<: *hardened
  build:
    context: ../..
    dockerfile: deploy/Dockerfile
    target: cpu
    args: [TORCH_INDEX]
  read_only: true
  tmpfs: [/tmp]

services:
  data:
    <<: *relgraph
    entrypoint: [sh, -c, "test -d demo || { rm -rf staging && relgraph demo --keep staging && mv staging demo; }"]
    volumes: ["data:/data"]

  relgraph:
    <<: *relgraph
    environment:
      RELGRAPH_STORE: /data/demo/store
      # Only these containers and this machine can connect, and the store contains only a public dataset.
      RELGRAPH_INSECURE: "true"
    volumes: ["data:/data:ro", "state:/state"]
    ports: ["127.0.0.1:50051:50051"]
    stop_grace_period: 35s
    depends_on:
      data: {condition: service_completed_successfully}

  traffic:
    <<: *relgraph
    entrypoint: [python, /traffic.py, /data/demo, "relgraph:50051"]
    init: true
    healthcheck: {disable: true}
    volumes: ["data:/data:ro", "./traffic.py:/traffic.py:ro"]
    depends_on:
      relgraph: {condition: service_healthy}

  prometheus:
    <<: *hardened
    image: prom/prometheus:v2.53.0
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/relgraph/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    <<: *hardened
    image: grafana/grafana:11.2.0
    environment:
      # Anonymous read-only access. Login is disabled, so the default admin password cannot be used.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/relgraph.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/relgraph.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/relgraph.yaml:ro
      - ../helm/relgraph/files/dashboard.json:/dashboards/relgraph.json:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  data:
  state:

image:
  # Required: where you pushed the image of deploy/Dockerfile.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

store:
  # Required: a claim that every replica can read, or else any other kind of volume, such as {nfs: {...}}.
  claimName: ""
  volume: {}
  # The store's directory in that volume.
  path: store
  # The timeout for loading the store, after which Kubernetes restarts the replica.
  startupSeconds: 900

# Required: TLS with tokens or client certificates, or else `insecure`.
access:
  # A Secret with tls.crt and tls.key.
  tlsSecret: ""
  # Require client certificates signed by the ca.crt of that Secret.
  clientCertificates: false
  # Secrets whose key `token` has one token per line. reload, accept and forget need an admin token.
  tokenSecret: ""
  adminTokenSecret: ""
  # Only if a firewall or a service mesh restricts access. Responses contain training ids and labels.
  insecure: false

# Drift state. Each replica has a volume of its own.
state:
  # If false, drift history and accepted baselines are deleted with the pod.
  persistent: true
  size: 2Gi
  storageClassName: ""

# Further options of `relgraph serve`, such as {max-sources: 5000}.
options: {}
# The timeout for completing accepted requests when a replica stops.
graceSeconds: 25

gpu:
  # One GPU for each replica. It needs the image's gpu target.
  enabled: false
  resource: nvidia.com/gpu
  runtimeClassName: ""

# The CPU request also sets the number of scoring threads. Memory must hold two stores during a reload.
resources:
  requests: {cpu: 2, memory: 4Gi}
  limits: {memory: 4Gi}

replicas: 2
maxUnavailable: 1
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}

monitoring:
  # A ServiceMonitor and a PrometheusRule, which need the Prometheus operator.
  enabled: false
  # The labels by which your Prometheus selects these two objects.
  labels: {}
  interval: 15s
  # Overrides thresholds at the top of files/alerts.yaml, such as {outlier_share: 0.05}.
  limits: {}
  # A ConfigMap for Grafana's sidecar. One dashboard shows all releases, so set this in only one.
  dashboard: false

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}

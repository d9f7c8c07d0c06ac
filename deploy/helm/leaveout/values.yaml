# cuda requests a GPU for each rank; cpu requests none.
device: cuda
gpuResource: nvidia.com/gpu

image:
  # No image is published: build the Dockerfile, and push it to your own registry.
  repository: leaveout
  # The default is the chart's appVersion, followed by -cpu when the device is cpu.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 1

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 4
  # As in a HorizontalPodAutoscaler. On GPUs, leaveout_calls through a metrics adapter is a better guide.
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}

# One server whose ranks share each model's rows, in place of replicas.
distributed:
  enabled: false
  nodes: 2
  ranksPerNode: 1
  # Restarts by torchrun. After those the container ends, and Kubernetes restarts it.
  maxRestarts: 0
  sharedMemory: 1Gi

# Options of `leaveout serve`. A null leaves the server's default.
server:
  memory: null
  maxCalls: null
  maxUpload: null
  keepVersions: null
  logLevel: null
  drainSeconds: 20
  # GiB of the node's disk for each pod, for what Redis cannot take.
  cacheSize: 8

# How long a stopping pod goes on serving, while the Service's endpoints drop it.
preStopSeconds: 5

resources:
  requests: {cpu: "2", memory: 16Gi}
  limits: {memory: 16Gi}

store:
  size: 100Gi
  storageClass: ""
  # Several replicas, autoscaling and several nodes need ReadWriteMany.
  accessMode: ReadWriteOnce
  existingClaim: ""

tokens:
  # A Secret with `token` and, optionally, `read-token`. Without one, both are generated.
  existingSecret: ""

tls:
  # A Secret with tls.crt and tls.key.
  secret: ""
  # A Secret with ca.crt. Callers then need a certificate from that authority, as well as a token.
  clientCASecret: ""

redis:
  # An external Redis. Without one, the chart runs its own.
  url: ""
  # A Secret with `password`. Without one, the bundled Redis gets a generated password.
  existingSecret: ""
  # A Secret with ca.crt, for a rediss:// URL with a private authority.
  caSecret: ""
  bundled:
    image: docker.io/library/redis:7.2-alpine
    # Keep this well below the memory limit.
    maxmemory: 6gb
    resources:
      requests: {cpu: 500m, memory: 8Gi}
      limits: {memory: 8Gi}

service:
  type: ClusterIP
  port: 50051
  annotations: {}

networkPolicy:
  enabled: true
  # NetworkPolicy peers. An empty list admits nobody.
  callers:
    - podSelector: {}
  scrapers:
    - podSelector: {}
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # What your Prometheus selects them by.
  labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard: false

extraEnv: []
podAnnotations: {}
runtimeClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}

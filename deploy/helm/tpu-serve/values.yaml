# A name on the Hugging Face hub, or a folder within the volume or the bucket. Requests use it as the model's name.
model: ""

tpu:
  type: "" # v5e, v5p, v6e or v7x
  topology: "" # as 2x2 or 2x2x2
  chipsPerHost: 0 # 0 derives it. Only 2x4 has a choice: one host of 8 chips, or two hosts if this is 4

parallel:
  stages: 0 # pipeline stages. 0 is as many as the partition has, or one
  partition: [] # the layers in each stage
  tensor: 0 # devices in a stage. 0 uses the whole slice

# More flags of `tpu-serve serve`, as ["--max-model-len=32768"].
args: []
# More variables, as in a pod's spec.
env: []

image:
  repository: tpu-serve # no image is published: build deploy/Dockerfile, push it, and name it here
  tag: "" # unset, the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

weights:
  source: hub # hub, volume or bucket
  claimName: "" # the volume. With the hub it keeps the download, which otherwise goes to the node's disk
  bucket: ""
  # Of gcsfuse. They fetch whole files in parallel into a cache in memory, from which the loader reads.
  mountOptions: "implicit-dirs,\
    file-cache:enable-parallel-downloads:true,\
    file-cache:parallel-downloads-per-file:100,\
    file-cache:max-parallel-downloads:-1,\
    file-cache:download-chunk-size-mb:10,\
    file-cache:cache-file-for-range-read:true"
  fileCacheGiB: null # the size of that cache. Unset, a little under half of the host's memory. 0 turns it off

# Compiled programs, shared by all pods. With neither, each new pod compiles for itself.
compileCache:
  claimName: "" # ReadWriteMany
  bucket: ""

hubToken: # for gated or private models
  secretName: ""
  key: token

apiKey:
  enabled: true
  secretName: "" # unset, the chart makes a secret with a random key, and keeps it across upgrades
  key: api-key

groupSecret: # with which the hosts of a replica prove themselves to each other. A replica of one host needs none
  secretName: "" # unset, the chart makes a secret with a random value, and keeps it across upgrades
  key: group-secret

ports:
  http: 8000
  grpc: 50051

service:
  type: ClusterIP
  annotations: {}

replicas: 1 # of the whole slice. The autoscaler overrides it
rollout: # surging needs a spare slice; without it, a single replica is down during an upgrade
  maxSurge: 0
  maxUnavailable: 1

startupSeconds: 3600 # to download, load and compile
preStopSeconds: 10 # for load balancers to forget a pod, while it still takes calls
drainSeconds: 90 # for open calls to finish after that

disruptionBudget:
  enabled: true

networkPolicy:
  enabled: true
  clients: # who may reach the HTTP and gRPC ports: the release's namespace. An empty list admits nobody
    - podSelector: {}

monitoring: # Managed Service for Prometheus
  enabled: false
  interval: 15s

autoscaling: # needs monitoring, and the Custom Metrics Stackdriver Adapter
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  waitingPerReplica: 8 # the queue's length to aim for
  scaleDownSeconds: 900 # a replica is slow to bring back

inferencePool: # for an inference gateway, whose endpoint picker is installed apart
  enabled: false
  protocol: http # or grpc, for which the chart also makes the endpoint picker's configuration
  gateway: gke # gets a HealthCheckPolicy and a GCPBackendPolicy. For Istio or another gateway, use other
  timeoutSeconds: 3600 # a GKE gateway ends a call that lasts longer, even while it streams
  endpointPicker:
    name: ""
    port: 9002

dashboard: # a ConfigMap for Grafana's sidecar
  enabled: false

serviceAccount:
  name: "" # unset, the chart makes one with the release's name
  annotations: {}

resources: {} # beside the TPUs
nodeSelector: {} # beside the TPUs'
tolerations: []
podAnnotations: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

# A name on the Hugging Face hub, or a folder within the volume or the bucket. Requests use it as the model's name.
model: ""

tpu:
  type: "" # v5e, v5p, v6e or v7x
  topology: "" # such as 2x2 or 2x2x2
  chipsPerHost: 0 # 0 derives it from the topology. Only 2x4 has a choice: 8 (one host, the default) or 4 (two hosts)

parallel:
  stages: 0 # the pipeline-parallel size. 0 uses the length of the partition, or 1 if that is empty
  partition: [] # the number of layers in each stage
  tensor: 0 # the tensor-parallel size. 0 divides all the slice's devices among the stages

# Extra flags for `tpu-serve serve`, such as ["--max-model-len=32768"].
args: []
# Extra environment variables, written as in a pod's spec.
env: []

image:
  repository: tpu-serve # no image is published: build deploy/Dockerfile, push it, and name it here
  tag: "" # defaults to the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

weights:
  source: hub # hub, volume or bucket
  claimName: "" # a PersistentVolumeClaim. With source hub, downloads go there instead of to the node's disk
  bucket: ""
  # Mount options for gcsfuse. These download whole files in parallel into an in-memory cache, which the loader reads.
  mountOptions: "implicit-dirs,\
    file-cache:enable-parallel-downloads:true,\
    file-cache:parallel-downloads-per-file:100,\
    file-cache:max-parallel-downloads:-1,\
    file-cache:download-chunk-size-mb:10,\
    file-cache:cache-file-for-range-read:true"
  fileCacheGiB: null # the size of that cache. The default is a little under half of the host's memory. 0 turns it off

# A compilation cache that all pods share, on a volume or in a bucket. With neither, every new pod compiles again.
compileCache:
  claimName: "" # the claim must be ReadWriteMany
  bucket: ""

hubToken: # for gated or private models
  secretName: ""
  key: token

apiKey:
  enabled: true
  secretName: "" # if empty, the chart creates a secret with a random key, and keeps it across upgrades
  key: api-key

groupSecret: # authenticates the hosts of a replica to each other. A single-host replica needs none
  secretName: "" # if empty, the chart creates a secret with a random value, and keeps it across upgrades
  key: group-secret

ports:
  http: 8000
  grpc: 50051

service:
  type: ClusterIP
  annotations: {}

replicas: 1 # each replica is a whole slice. The autoscaler overrides this
rollout: # surging needs a spare slice; without it, a single replica is down during an upgrade
  maxSurge: 0
  maxUnavailable: 1

startupSeconds: 3600 # the time allowed for downloading, loading and compiling
preStopSeconds: 10 # how long a terminating pod still accepts requests, while load balancers remove it
drainSeconds: 90 # how long running requests then have to finish

disruptionBudget:
  enabled: true

networkPolicy:
  enabled: true
  clients: # who may reach the HTTP and gRPC ports; by default, the release's namespace. An empty list admits nobody
    - podSelector: {}

monitoring: # Managed Service for Prometheus
  enabled: false
  interval: 15s

autoscaling: # needs monitoring, and the Custom Metrics Stackdriver Adapter
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  waitingPerReplica: 8 # the target number of waiting requests per replica
  scaleDownSeconds: 900 # this is long because a replica is slow to start again

inferencePool: # for an inference gateway, whose endpoint picker is installed separately
  enabled: false
  protocol: http # or grpc, for which the chart also makes the endpoint picker's configuration
  gateway: gke # gke adds a HealthCheckPolicy and a GCPBackendPolicy. For Istio or another gateway, use other
  timeoutSeconds: 3600 # a GKE gateway ends a call that lasts longer, even while it streams
  endpointPicker:
    name: ""
    port: 9002

dashboard: # a ConfigMap for Grafana's sidecar
  enabled: false

serviceAccount:
  name: "" # if empty, the chart creates one with the release's name
  annotations: {}

resources: {} # in addition to the TPU chips, which the chart requests
nodeSelector: {} # in addition to the TPU node labels, which the chart sets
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

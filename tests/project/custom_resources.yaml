# The fields of custom resources that the chart may use, with the types and limits that their publishers define. Any other
# field is an error. To use one more, add it here from its definition.

# kubernetes-sigs/lws, api/leaderworkerset/v1/leaderworkerset_types.go at e10d6ba
leaderworkerset.x-k8s.io/v1 LeaderWorkerSet:
  required: [leaderWorkerTemplate]
  properties:
    replicas: {type: integer}
    startupPolicy: {enum: [LeaderCreated, LeaderReady]}
    rolloutStrategy:
      required: [type]
      properties:
        type: {enum: [RollingUpdate]}
        rollingUpdateConfiguration:
          properties:
            maxUnavailable: {type: [integer, string]}
            maxSurge: {type: [integer, string]}
    leaderWorkerTemplate:
      required: [workerTemplate]
      properties:
        size: {type: integer, minimum: 1}
        restartPolicy: {enum: [Default, RecreateGroupOnPodRestart]}
        leaderTemplate: {type: object} # these two are checked as the built-in PodTemplate
        workerTemplate: {type: object}

# GoogleCloudPlatform/prometheus-engine, charts/operator/crds/monitoring.googleapis.com_podmonitorings.yaml at 0e306f1
monitoring.googleapis.com/v1 PodMonitoring:
  required: [endpoints, selector]
  properties:
    selector:
      properties:
        matchLabels: {type: object, additionalProperties: {type: string}}
    endpoints:
      type: array
      items:
        required: [port]
        properties:
          port: {type: [integer, string]}
          path: {type: string}
          interval: {type: string, pattern: "^([0-9]+(y|w|d|h|m|s|ms))+$"}

# kubernetes-sigs/gateway-api-inference-extension, config/crd/bases/inference.networking.k8s.io_inferencepools.yaml at
# 9a4023f; appProtocol is from the later InferencePoolSpec of its v1 API.
inference.networking.k8s.io/v1 InferencePool:
  required: [endpointPickerRef, selector, targetPorts]
  properties:
    selector:
      required: [matchLabels]
      properties:
        matchLabels: {type: object, minProperties: 1, additionalProperties: {type: string, maxLength: 63}}
    targetPorts:
      type: array
      minItems: 1
      maxItems: 8
      items: &port
        required: [number]
        properties:
          number: {type: integer, minimum: 1, maximum: 65535}
    appProtocol: {enum: [http, kubernetes.io/h2c]}
    endpointPickerRef:
      required: [name, port] # the port, because it refers to a Service
      properties:
        name: {type: string, minLength: 1, maxLength: 253}
        port: *port

# GoogleCloudPlatform/gke-gateway-api, config/crd/networking.gke.io_gcpbackendpolicies.yaml at 0e9156b
networking.gke.io/v1 GCPBackendPolicy:
  required: [targetRef]
  properties:
    targetRef: &target
      required: [group, kind, name]
      properties:
        group: {type: string, maxLength: 253}
        kind: {type: string, minLength: 1, maxLength: 63}
        name: {type: string, minLength: 1, maxLength: 253}
    default:
      properties:
        timeoutSec: {type: integer, minimum: 1, maximum: 2147483647}
        connectionDraining:
          properties:
            drainingTimeoutSec: {type: integer, minimum: 0, maximum: 3600}

# The same repository, config/crd/networking.gke.io_healthcheckpolicies.yaml at 16e4950
networking.gke.io/v1 HealthCheckPolicy:
  required: [targetRef]
  properties:
    targetRef: *target
    default:
      properties:
        config:
          minProperties: 2
          maxProperties: 2
          properties:
            type: {enum: [TCP, HTTP, HTTPS, HTTP2, GRPC]}
            httpHealthCheck:
              properties:
                portSpecification: {enum: [USE_FIXED_PORT, USE_NAMED_PORT, USE_SERVING_PORT]}
                port: {type: integer, minimum: 1, maximum: 65535}
                requestPath: {type: string, maxLength: 2048}

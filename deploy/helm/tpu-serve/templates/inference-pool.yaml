{{- with .Values.inferencePool }}
{{- if .enabled }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata: {{- include "tpu-serve.metadata" $ | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "tpu-serve.servers" $ | nindent 6 }}
  targetPorts:
    - number: {{ get $.Values.ports .protocol }}
  {{- if eq .protocol "grpc" }}
  appProtocol: kubernetes.io/h2c
  {{- end }}
  endpointPickerRef:
    name: {{ quote .endpointPicker.name }}
    port:
      number: {{ .endpointPicker.port }}
{{- if eq .protocol "grpc" }}
---
# The endpoint picker's configuration. Without it, the picker would ask the pool's gRPC port for metrics.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tpu-serve.name" $ }}-picker
  labels: {{- include "tpu-serve.labels" $ | nindent 4 }}
data:
  config.yaml: |
    apiVersion: llm-d.ai/v1alpha1
    kind: EndpointPickerConfig
    plugins:
      - {type: metrics-data-source, parameters: {port: {{ $.Values.ports.http }}, path: /metrics}}
      - {type: core-metrics-extractor}
      - {type: vllmgrpc-parser}
      - {type: queue-scorer}
      - {type: kv-cache-utilization-scorer}
      - {type: prefix-cache-scorer}
    dataLayer:
      sources: [{pluginRef: metrics-data-source, extractors: [{pluginRef: core-metrics-extractor}]}]
    requestHandler:
      parsers: [{pluginRef: vllmgrpc-parser}]
    schedulingProfiles:
      - name: default
        plugins:
          - {pluginRef: queue-scorer, weight: 2}
          - {pluginRef: kv-cache-utilization-scorer, weight: 2}
          - {pluginRef: prefix-cache-scorer, weight: 3}
{{- end }}
{{- if eq .gateway "gke" }}
{{- $pool := dict "group" "inference.networking.k8s.io" "kind" "InferencePool" "name" (include "tpu-serve.name" $) }}
---
# Without this, the load balancer would probe / on the pool's port, and find no healthy backend.
apiVersion: networking.gke.io/v1
kind: HealthCheckPolicy
metadata: {{- include "tpu-serve.metadata" $ | nindent 2 }}
spec:
  targetRef: {{- toYaml $pool | nindent 4 }}
  default:
    config:
      type: HTTP
      httpHealthCheck: {portSpecification: USE_FIXED_PORT, port: {{ $.Values.ports.http }}, requestPath: /health}
---
# Without this, the load balancer would end every request after 30 seconds, and a draining pod's immediately.
apiVersion: networking.gke.io/v1
kind: GCPBackendPolicy
metadata: {{- include "tpu-serve.metadata" $ | nindent 2 }}
spec:
  targetRef: {{- toYaml $pool | nindent 4 }}
  default:
    timeoutSec: {{ int .timeoutSeconds }}
    connectionDraining:
      drainingTimeoutSec: {{ min 3600 (add $.Values.preStopSeconds $.Values.drainSeconds) }}
{{- end }}
{{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "tpu-serve.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "tpu-serve.allPods" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # The ports of JAX and of the TPU runtime are not authenticated, so only the release's own pods may reach them.
    - from:
        - podSelector:
            matchLabels: {{- include "tpu-serve.allPods" . | nindent 14 }}
    {{- with .Values.networkPolicy.clients }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: {{ $.Values.ports.http }}}, {port: {{ $.Values.ports.grpc }}}]
    {{- end }}
    {{- if and .Values.inferencePool.enabled (eq .Values.inferencePool.gateway "gke") }}
    - from: [{ipBlock: {cidr: 35.191.0.0/16}}, {ipBlock: {cidr: 130.211.0.0/22}}] # Google's health checks
      ports: [{port: {{ .Values.ports.http }}}]
    {{- end }}
    {{- if .Values.monitoring.enabled }}
    - from:
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: [gmp-system, gke-gmp-system]}
      ports: [{port: {{ .Values.ports.http }}}]
    {{- end }}
{{- end }}

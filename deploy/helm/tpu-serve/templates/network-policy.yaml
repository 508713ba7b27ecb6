{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "tpu-serve.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "tpu-serve.allPods" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Nothing between the hosts is authenticated, and the TPU runtime has ports of its own, so only they may reach these.
    - from:
        - podSelector:
            matchLabels: {{- include "tpu-serve.allPods" . | nindent 14 }}
    {{- with .Values.networkPolicy.clients }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: {{ $.Values.ports.http }}}, {port: {{ $.Values.ports.grpc }}}]
    {{- end }}
    {{- if .Values.monitoring.enabled }}
    - from:
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: [gmp-system, gke-gmp-system]}
      ports: [{port: {{ .Values.ports.http }}}]
    {{- end }}
{{- end }}

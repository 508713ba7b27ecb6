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
{{- end }}
{{- end }}

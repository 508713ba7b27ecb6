apiVersion: v1
kind: Service
metadata:
  {{- include "tpu-serve.metadata" . | nindent 2 }}
  annotations: {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "tpu-serve.servers" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.ports.http }}, targetPort: http, appProtocol: http}
    - {name: grpc, port: {{ .Values.ports.grpc }}, targetPort: grpc, appProtocol: kubernetes.io/h2c}

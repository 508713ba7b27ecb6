{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.googleapis.com/v1
kind: PodMonitoring
metadata: {{- include "tpu-serve.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "tpu-serve.servers" . | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: {{ .Values.monitoring.interval }}}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tpu-serve.metadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  tpu-serve.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}

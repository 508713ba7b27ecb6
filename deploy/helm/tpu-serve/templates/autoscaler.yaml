{{- with .Values.autoscaling }}
{{- if .enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "tpu-serve.metadata" $ | nindent 2 }}
spec:
  {{- if eq (int (include "tpu-serve.slice" $ | fromYaml).hosts) 1 }}
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "tpu-serve.name" $ | quote }}}
  {{- else }}
  scaleTargetRef: {apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: {{ include "tpu-serve.groupName" $ }}}
  {{- end }}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric:
          name: prometheus.googleapis.com|vllm:num_requests_waiting|gauge
        target: {type: AverageValue, averageValue: {{ quote .waitingPerReplica }}}
  behavior:
    # A replica takes minutes to start, and an empty queue does not mean that one could be spared.
    scaleUp:
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
    scaleDown:
      stabilizationWindowSeconds: {{ .scaleDownSeconds }}
      policies: [{type: Pods, value: 1, periodSeconds: 600}]
{{- end }}
{{- end }}

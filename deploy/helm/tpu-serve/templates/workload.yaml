{{- $slice := include "tpu-serve.slice" . | fromYaml }}
{{- if eq (int $slice.hosts) 1 }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tpu-serve.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 1200 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{- toYaml .Values.rollout | nindent 6 }}
  selector:
    matchLabels: {{- include "tpu-serve.servers" . | nindent 6 }}
  template: {{- include "tpu-serve.pod" (dict "root" . "role" "server") | nindent 4 }}
{{- else }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: {{ include "tpu-serve.groupName" . }}
  labels: {{- include "tpu-serve.labels" . | nindent 4 }}
  annotations:
    leaderworkerset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool # a node pool is one slice
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  startupPolicy: LeaderCreated # the leader is not ready until its workers have joined
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{- toYaml .Values.rollout | nindent 6 }}
  leaderWorkerTemplate:
    size: {{ $slice.hosts }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate: {{- include "tpu-serve.pod" (dict "root" . "role" "server") | nindent 6 }}
    workerTemplate: {{- include "tpu-serve.pod" (dict "root" . "role" "worker") | nindent 6 }}
{{- end }}

{{- if .Values.disruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "tpu-serve.metadata" . | nindent 2 }}
spec:
  # Workers count too: evicting one takes its group down, and no other pod may follow until that is back.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tpu-serve.allPods" . | nindent 6 }}
{{- end }}

{{- if not .Values.serviceAccount.name }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "tpu-serve.metadata" . | nindent 2 }}
  annotations: {{- toYaml .Values.serviceAccount.annotations | nindent 4 }}
automountServiceAccountToken: false
{{- end }}
{{- /* The secrets are separate, so that reading the API key does not let anyone join a group. */}}
{{- $secrets := dict }}
{{- if and .Values.apiKey.enabled (not .Values.apiKey.secretName) }}
{{- $_ := set $secrets (include "tpu-serve.name" .) .Values.apiKey.key }}
{{- end }}
{{- if and (gt (int (include "tpu-serve.slice" . | fromYaml).hosts) 1) (not .Values.groupSecret.secretName) }}
{{- $_ := set $secrets (include "tpu-serve.groupName" .) .Values.groupSecret.key }}
{{- end }}
{{- range $name, $key := $secrets }}
{{- $earlier := lookup "v1" "Secret" $.Release.Namespace $name }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ quote $name }}
  labels: {{- include "tpu-serve.labels" $ | nindent 4 }}
data:
  {{ quote $key }}: {{ dig "data" $key (randAlphaNum 40 | b64enc) $earlier | quote }}
{{- end }}

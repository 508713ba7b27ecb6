{{- if not .Values.serviceAccount.name }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "tpu-serve.metadata" . | nindent 2 }}
  annotations: {{- toYaml .Values.serviceAccount.annotations | nindent 4 }}
automountServiceAccountToken: false
{{- end }}
{{- with .Values.apiKey }}
{{- if and .enabled (not .secretName) }}
{{- $earlier := lookup "v1" "Secret" $.Release.Namespace (include "tpu-serve.name" $) }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "tpu-serve.metadata" $ | nindent 2 }}
data:
  {{ quote .key }}: {{ dig "data" .key (randAlphaNum 40 | b64enc) $earlier | quote }}
{{- end }}
{{- end }}

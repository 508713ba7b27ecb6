{{/* The release's name, kept short since a LeaderWorkerSet adds indexes and a hash to it in 63-character labels. */}}
{{- define "tpu-serve.name" -}}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,39}$" .Release.Name) -}}
{{- fail "the release's name becomes a Service's and its pods', so it must begin with a letter and have no dot and at most 40 characters" -}}
{{- end -}}
{{- .Release.Name -}}
{{- end }}

{{/* The LeaderWorkerSet's name. It cannot be the Service's, as its controller creates a Service of this name. */}}
{{- define "tpu-serve.groupName" -}}
{{- include "tpu-serve.name" . }}-g
{{- end }}

{{- define "tpu-serve.allPods" -}}
app.kubernetes.io/name: tpu-serve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The labels of the pods that serve requests, which excludes a group's workers. */}}
{{- define "tpu-serve.servers" -}}
{{ include "tpu-serve.allPods" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "tpu-serve.labels" -}}
{{ include "tpu-serve.allPods" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "tpu-serve.metadata" -}}
name: {{ include "tpu-serve.name" . | quote }}
labels:
  {{- include "tpu-serve.labels" . | nindent 2 }}
{{- end }}

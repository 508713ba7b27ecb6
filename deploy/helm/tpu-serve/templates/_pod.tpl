{{/* Renders a pod template, given a dict with "root" and "role". A server and its workers run the same command. */}}
{{- define "tpu-serve.pod" -}}
{{- $isServer := eq .role "server" -}}
{{- $role := .role -}}
{{- with .root -}}
{{- $values := .Values -}}
{{- $slice := include "tpu-serve.slice" . | fromYaml -}}
{{- $annotations := deepCopy $values.podAnnotations -}}
{{- if or $values.weights.bucket $values.compileCache.bucket -}}
{{- $annotations = merge $annotations (dict "gke-gcsfuse/volumes" "true" "gke-gcsfuse/cpu-limit" "0" "gke-gcsfuse/memory-limit" "0" "gke-gcsfuse/ephemeral-storage-limit" "0") -}}
{{- end -}}
metadata:
  labels:
    {{- include "tpu-serve.allPods" . | nindent 4 }}
    app.kubernetes.io/component: {{ $role }}
  annotations: {{- toYaml $annotations | nindent 4 }}
spec:
  serviceAccountName: {{ $values.serviceAccount.name | default (include "tpu-serve.name" .) | quote }}
  automountServiceAccountToken: false
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ add $values.preStopSeconds $values.drainSeconds 20 }}
  securityContext: {{- toYaml $values.podSecurityContext | nindent 4 }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- $tpuNodes := dict "cloud.google.com/gke-tpu-accelerator" $slice.accelerator "cloud.google.com/gke-tpu-topology" $values.tpu.topology }}
  nodeSelector: {{- merge $tpuNodes $values.nodeSelector | toYaml | nindent 4 }}
  tolerations: {{- append $values.tolerations (dict "key" "google.com/tpu" "operator" "Exists" "effect" "NoSchedule") | toYaml | nindent 4 }}
  containers:
    - name: tpu-serve
      image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default .Chart.AppVersion) | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      command: [tpu-serve, serve]
      args: {{- include "tpu-serve.args" . | nindent 8 }}
      env: {{- include "tpu-serve.env" (dict "root" . "isServer" $isServer) | nindent 8 }}
      {{- $chips := dict "google.com/tpu" $slice.chipsPerHost }}
      resources: {{- merge (dict "requests" (deepCopy $chips) "limits" $chips) $values.resources | toYaml | nindent 8 }}
      securityContext: {{- toYaml $values.securityContext | nindent 8 }}
      terminationMessagePolicy: FallbackToLogsOnError
      lifecycle:
        preStop: # on workers too, since a signal to any host begins the drain
          sleep:
            seconds: {{ $values.preStopSeconds }}
      {{- if $isServer }}
      ports:
        - {name: http, containerPort: {{ $values.ports.http }}}
        - {name: grpc, containerPort: {{ $values.ports.grpc }}}
      startupProbe:
        httpGet: {path: /health, port: http}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: {{ div $values.startupSeconds 5 }}
      readinessProbe:
        httpGet: {path: /health, port: http}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 2
      livenessProbe:
        httpGet: {path: /live, port: http}
        periodSeconds: 10
        timeoutSeconds: 10
        failureThreshold: 6
      {{- end }}
      volumeMounts:
        - {name: weights, mountPath: /models, readOnly: {{ ne $values.weights.source "hub" }}}
        - {name: compile-cache, mountPath: /cache}
        - {name: scratch, mountPath: /tmp}
  volumes:
    {{- $owner := printf "uid=%d,gid=%d" (int $values.podSecurityContext.runAsUser) (int $values.podSecurityContext.runAsGroup) }}
    - name: weights
      {{- $cacheGiB := int (ternary $slice.fileCacheGiB $values.weights.fileCacheGiB (kindIs "invalid" $values.weights.fileCacheGiB)) }}
      {{- $options := list }}
      {{- range splitList "," $values.weights.mountOptions }}
      {{- if or $cacheGiB (not (hasPrefix "file-cache" .)) }}{{ $options = append $options . }}{{ end }}
      {{- end }}
      {{- if $cacheGiB }}{{ $options = append $options (printf "file-cache:max-size-mb:%d" (mul 1024 $cacheGiB)) }}{{ end }}
      {{- $options = append $options $owner | compact | join "," }}
      {{- include "tpu-serve.volume" (merge (dict "readOnly" (ne $values.weights.source "hub") "options" $options) $values.weights) | nindent 6 }}
    {{- if and $values.weights.bucket $cacheGiB }}
    - name: gke-gcsfuse-cache # GKE's sidecar keeps its file cache in the volume of this name
      emptyDir: {medium: Memory}
    {{- end }}
    - name: compile-cache
      {{- include "tpu-serve.volume" (merge (dict "readOnly" false "options" (print "implicit-dirs," $owner)) $values.compileCache) | nindent 6 }}
    - name: scratch
      emptyDir: {}
{{- end -}}
{{- end }}

{{- define "tpu-serve.args" -}}
{{- $slice := include "tpu-serve.slice" . | fromYaml -}}
{{- with .Values -}}
{{- $args := list
  (print "--model=" (ternary "" "/models/" (eq .weights.source "hub")) .model)
  "--host=0.0.0.0"
  (print "--port=" .ports.http)
  (print "--grpc-port=" .ports.grpc)
  (print "--tensor-parallel-size=" $slice.tensor)
  (print "--pipeline-parallel-size=" $slice.stages)
  (print "--shutdown-timeout=" .drainSeconds)
  "--no-use-tqdm-on-load"
  (print "--served-model-name=" .model) -}}
{{- with .parallel.partition }}{{ $args = append $args (print "--pipeline-partition=" (join "," .)) }}{{ end -}}
{{- $literal := list -}}
{{- range concat $args .args }}{{ $literal = append $literal (replace "$" "$$" .) }}{{/* escaped, or the kubelet would expand $(NAME) */}}{{ end -}}
{{- toYaml $literal -}}
{{- end -}}
{{- end }}

{{- define "tpu-serve.env" -}}
{{- $values := .root.Values -}}
- {name: JAX_PLATFORMS, value: "tpu,cpu"} # so that a TPU that cannot be opened is an error
- {name: JAX_COMPILATION_CACHE_DIR, value: /cache/tpu-serve}
- {name: HOME, value: /tmp}
{{- if eq $values.weights.source "hub" }}
- {name: HF_HOME, value: /models}
{{- end }}
{{- with $values.hubToken.secretName }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: {{ quote $values.hubToken.key }}}
{{- end }}
{{- if and .isServer $values.apiKey.enabled }}
- name: TPU_SERVE_API_KEY
  valueFrom:
    secretKeyRef: {name: {{ $values.apiKey.secretName | default (include "tpu-serve.name" .root) | quote }}, key: {{ quote $values.apiKey.key }}}
{{- end }}
{{- if gt (int (include "tpu-serve.slice" .root | fromYaml).hosts) 1 }}
- name: TPU_SERVE_GROUP_SECRET
  valueFrom:
    secretKeyRef: {name: {{ $values.groupSecret.secretName | default (include "tpu-serve.groupName" .root) | quote }}, key: {{ quote $values.groupSecret.key }}}
{{- end }}
{{- with $values.env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "tpu-serve.volume" -}}
{{- if .bucket -}}
csi:
  driver: gcsfuse.csi.storage.gke.io
  readOnly: {{ .readOnly }}
  volumeAttributes: {bucketName: {{ quote .bucket }}, mountOptions: {{ quote .options }}}
{{- else if .claimName -}}
persistentVolumeClaim: {claimName: {{ quote .claimName }}, readOnly: {{ .readOnly }}}
{{- else -}}
emptyDir: {}
{{- end -}}
{{- end }}

{{/* Renders nothing. It refuses values that contradict each other, or that would have no effect. */}}
{{- with .Values -}}
{{- $_ := required "model is needed: a name on the hub, or a folder within the volume or the bucket" .model -}}
{{- $derived := dict
  "--model" "model" "--host" "service" "--port" "ports.http" "--grpc-port" "ports.grpc" "--shutdown-timeout" "drainSeconds"
  "--api-key" "apiKey" "-tp" "parallel.tensor" "--tensor-parallel-size" "parallel.tensor" "-pp" "parallel.stages"
  "--pipeline-parallel-size" "parallel.stages" "--pipeline-partition" "parallel.partition" "--download-dir" "weights"
  "--coordinator-address" "tpu" "--num-processes" "tpu" "--process-id" "tpu" -}}
{{- range .args -}}
{{- $flag := splitList "=" . | first | replace "_" "-" -}}
{{- if hasKey $derived $flag -}}
{{- fail (printf "args has %s, which the chart sets; use the value %s" $flag (get $derived $flag)) -}}
{{- else if hasPrefix "--ssl-" $flag -}}
{{- fail (printf "args has %s, but the probes speak plain HTTP; end TLS at a gateway" $flag) -}}
{{- end -}}
{{- end -}}
{{- if ne (eq .weights.source "bucket") (not (empty .weights.bucket)) -}}
{{- fail "weights.bucket and weights.source=bucket go together" -}}
{{- else if and (eq .weights.source "volume") (not .weights.claimName) -}}
{{- fail "weights.source=volume needs weights.claimName" -}}
{{- else if and .weights.bucket .weights.claimName -}}
{{- fail "weights.claimName has no use with a bucket" -}}
{{- else if and .weights.fileCacheGiB (not .weights.bucket) -}}
{{- fail "weights.fileCacheGiB has no use without a bucket" -}}
{{- else if regexMatch "file-cache[:-]max-size-mb" .weights.mountOptions -}}
{{- fail "weights.mountOptions has the file cache's size, which the chart sets; use the value weights.fileCacheGiB" -}}
{{- else if contains "/" (print .weights.bucket .compileCache.bucket) -}}
{{- fail "a bucket is given by its name alone, without gs:// or a folder; the weights' folder is the value model" -}}
{{- else if and .compileCache.bucket .compileCache.claimName -}}
{{- fail "compileCache takes a bucket or a claimName, not both" -}}
{{- else if and .apiKey.secretName (not .apiKey.enabled) -}}
{{- fail "apiKey.secretName has no use without apiKey.enabled" -}}
{{- else if and .serviceAccount.name .serviceAccount.annotations -}}
{{- fail "serviceAccount.annotations are for an account that the chart makes, so they have no use with serviceAccount.name" -}}
{{- else if and (ne .service.type "ClusterIP") (not .apiKey.enabled) -}}
{{- fail (printf "service.type=%s would open the model to others, so it needs apiKey.enabled" .service.type) -}}
{{- else if ne 4 (len (uniq (list (int .ports.http) (int .ports.grpc) 29500 29501))) -}}
{{- fail "ports.http and ports.grpc must differ from each other, and from 29500 and 29501, which join the hosts" -}}
{{- else if not (or .rollout.maxSurge .rollout.maxUnavailable) -}}
{{- fail "with rollout.maxSurge and rollout.maxUnavailable both 0, no upgrade could begin" -}}
{{- else if and .autoscaling.enabled (not .monitoring.enabled) -}}
{{- fail "autoscaling reads the queue's length from Prometheus, so it needs monitoring.enabled" -}}
{{- else if gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas) -}}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" -}}
{{- else if and .inferencePool.enabled (not .inferencePool.endpointPicker.name) -}}
{{- fail "inferencePool needs endpointPicker.name, the Service of its endpoint picker" -}}
{{- end -}}
{{- end -}}

{{/* Validates the values under tpu and parallel, and returns the slice's hosts, chips and parallel sizes as YAML. */}}
{{- define "tpu-serve.slice" -}}
{{- $tpu := .Values.tpu -}}
{{- $chip := get (.Files.Get "files/chips.yaml" | fromYaml) (required "tpu.type is needed: v5e, v5p, v6e or v7x" $tpu.type) -}}
{{- $version := .Capabilities.KubeVersion.Version -}}
{{- if and $chip.minVersion (not (semverCompare (print ">=" $chip.minVersion) $version)) -}}
{{- fail (printf "%s needs GKE %s or later, but the cluster has %s; away from a cluster, give helm --kube-version" $tpu.type $chip.minVersion $version) -}}
{{- end -}}
{{- $name := printf "%s %s" $tpu.type $tpu.topology -}}
{{- $choices := get $chip.topologies $tpu.topology -}}
{{- if not $choices -}}
{{- fail (printf "tpu.topology is %q, but %s comes in %s" $tpu.topology $tpu.type (keys $chip.topologies | sortAlpha | join ", ")) -}}
{{- end -}}
{{- $perHost := int ($tpu.chipsPerHost | default (first $choices)) -}}
{{- if not (has (toString $perHost) (toStrings $choices)) -}}
{{- fail (printf "tpu.chipsPerHost is %d, but the hosts of %s have %s chips" $perHost $name (join " or " $choices)) -}}
{{- end -}}
{{- $chips := 1 -}}
{{- range splitList "x" $tpu.topology }}{{ $chips = mul $chips . }}{{ end -}}
{{- $hosts := div $chips $perHost -}}
{{- $devices := mul $chips $chip.devices -}}

{{- $parallel := .Values.parallel -}}
{{- $stages := int ($parallel.stages | default (len $parallel.partition) | default 1) -}}
{{- if and $parallel.partition (ne $stages (len $parallel.partition)) -}}
{{- fail (printf "parallel.stages is %d, but parallel.partition has %d" $stages (len $parallel.partition)) -}}
{{- end -}}
{{- if and (not $parallel.tensor) (mod $devices $stages) -}}
{{- fail (printf "%d stages cannot share the %d devices of %s evenly" $stages $devices $name) -}}
{{- end -}}
{{- $tensor := int ($parallel.tensor | default (div $devices $stages)) -}}
{{- $used := mul $tensor $stages -}}
{{- if or (gt $used $devices) (and (gt $hosts 1) (lt $used $devices)) -}}
{{- fail (printf "parallel asks for %d devices, but %s has %d%s" $used $name $devices (ternary ", and several hosts must use all of theirs" "" (gt $hosts 1))) -}}
{{- end -}}
{{- dict "accelerator" $chip.accelerator "chipsPerHost" $perHost "hosts" $hosts "stages" $stages "tensor" $tensor "fileCacheGiB" (mul $chip.fileCacheGiB $perHost) | toYaml -}}
{{- end }}

# Qwen3-235B-A22B-Thinking on two v7x hosts, from a bucket, with a shared compile cache.
model: Qwen3-235B-A22B-Thinking-2507
tpu: {type: v7x, topology: 2x2x2}
args:
  - --max-model-len=32768
  - --max-num-seqs=256
  - --block-size=128
  - --reasoning-parser=deepseek_r1
  - --tool-call-parser=hermes
weights: {source: bucket, bucket: my-models}
compileCache: {bucket: my-compile-cache}
monitoring: {enabled: true}
autoscaling: {enabled: true, maxReplicas: 2}

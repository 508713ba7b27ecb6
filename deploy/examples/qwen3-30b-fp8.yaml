# Qwen3-30B-A3B in compressed-tensors FP8 on one v6e host, monitored and autoscaled.
model: RedHatAI/Qwen3-30B-A3B-FP8-dynamic
tpu: {type: v6e, topology: 2x2}
args: [--reasoning-parser=qwen3, --tool-call-parser=hermes]
monitoring: {enabled: true}
autoscaling: {enabled: true}
dashboard: {enabled: true}

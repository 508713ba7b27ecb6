# Qwen3-30B-A3B in compressed-tensors INT8 on one v5e host of eight chips, from a bucket.
model: Qwen3-30B-A3B-W8A8
tpu: {type: v5e, topology: 2x4}
args: [--reasoning-parser=qwen3]
weights: {source: bucket, bucket: my-models}

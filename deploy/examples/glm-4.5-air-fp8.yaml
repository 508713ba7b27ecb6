# GLM-4.5-Air in FP8 as four uneven stages on one v7x host, from a volume.
model: GLM-4.5-Air-FP8
tpu: {type: v7x, topology: 2x2x1}
parallel: {partition: [3, 8, 27, 8], tensor: 1}
args: [--max-model-len=8192, --max-num-seqs=512, --reasoning-parser=glm45, --tool-call-parser=glm45]
weights: {source: volume, claimName: models}

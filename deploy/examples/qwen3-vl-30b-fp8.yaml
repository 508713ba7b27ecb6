# Qwen3-VL-30B-A3B in block FP8 on one v6e host, behind an inference gateway.
model: Qwen/Qwen3-VL-30B-A3B-Instruct-FP8
tpu: {type: v6e, topology: 2x2}
args: [--tool-call-parser=hermes, --limit-mm-per-prompt.image=8]
inferencePool:
  enabled: true
  endpointPicker: {name: endpoint-picker}
networkPolicy:
  clients:
    - podSelector: {}
    - ipBlock: {cidr: 10.129.0.0/23} # the proxy-only subnet of your gateway

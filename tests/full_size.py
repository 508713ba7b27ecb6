"""The dimensions of published models, and five deployments of them that are known to fail elsewhere."""

import json

from tpu_serve.checkpoint.files.folder import Folder
from tpu_serve.config import engine_config
from tpu_serve.devices.hardware import find_hardware
from tpu_serve.planning.planner import Planner
from tpu_serve.planning.targets import Target

QWEN3_30B = dict(
    architectures=["Qwen3MoeForCausalLM"],
    vocab_size=151936,
    hidden_size=2048,
    num_hidden_layers=48,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    intermediate_size=6144,
    moe_intermediate_size=768,
    num_experts=128,
    num_experts_per_tok=8,
    norm_topk_prob=True,
    max_position_embeddings=40960,
    rope_theta=1e6,
)
GRANITE_HEADS = dict(num_attention_heads=16, num_key_value_heads=8, head_dim=64)
GLM_AIR = dict(
    architectures=["Glm4MoeForCausalLM"],
    vocab_size=151552,
    hidden_size=4096,
    num_hidden_layers=46,
    num_attention_heads=96,
    num_key_value_heads=8,
    head_dim=128,
    intermediate_size=10944,
    moe_intermediate_size=1408,
    n_routed_experts=128,
    n_shared_experts=1,
    first_k_dense_replace=1,
    num_experts_per_tok=8,
    attention_bias=True,
    max_position_embeddings=131072,
    rope_theta=1e6,
)
QWEN3_VL = dict(
    architectures=["Qwen3VLMoeForConditionalGeneration"],
    text_config=QWEN3_30B | dict(max_position_embeddings=262144),
    image_token_id=151655,
    video_token_id=151656,
    vision_config=dict(
        depth=27,
        deepstack_visual_indexes=[8, 16, 24],
        hidden_size=1152,
        intermediate_size=4304,
        num_heads=16,
        num_position_embeddings=2304,
        out_hidden_size=2048,
        patch_size=16,
        spatial_merge_size=2,
        temporal_patch_size=2,
    ),
)
BLOCK_FP8 = dict(quant_method="fp8", weight_block_size=[128, 128])
AWQ = dict(quant_method="awq", bits=4, group_size=128)
QWEN3_235B = QWEN3_30B | dict(
    hidden_size=4096,
    num_hidden_layers=94,
    num_attention_heads=64,
    intermediate_size=12288,
    moe_intermediate_size=1536,
    max_position_embeddings=262144,
)
GB = 10**9


def by_channel(kind):
    numbers = dict(num_bits=8, type=kind, strategy="channel")
    group = dict(targets=["Linear"], weights=numbers, input_activations=numbers | dict(strategy="token"))
    return dict(quant_method="compressed-tensors", format=f"{kind}-quantized", config_groups=dict(all=group))


FP8, INT8 = by_channel("float"), by_channel("int")
STAGED = dict(pipeline_partition=[3, 8, 27, 8], max_model_len=8192, max_num_seqs=512)
LONG = dict(max_model_len=32768, max_num_seqs=256, block_size=128)
DEPLOYMENTS = {
    "qwen3 fp8": (QWEN3_30B, FP8, "v6e:2x2", dict(tensor_parallel_size=4)),
    "qwen3-vl": (QWEN3_VL, BLOCK_FP8, "v6e:2x2", dict(tensor_parallel_size=4)),
    "glm in stages": (GLM_AIR, FP8, "v7x:2x2x1", dict(tensor_parallel_size=1, **STAGED)),
    "qwen3 int8": (QWEN3_30B, INT8, "v5e:2x4", dict(tensor_parallel_size=8)),
    "qwen3 235b": (QWEN3_235B, None, "v7x:2x2x2", dict(tensor_parallel_size=16, **LONG)),
}
ON_GPUS = {
    "qwen3 fp8": (QWEN3_30B, FP8, "h100:1", {}),
    "qwen3 int8": (QWEN3_30B, INT8, "h100:1", {}),
    "glm in stages": (GLM_AIR, FP8, "h100:4", STAGED),
    "qwen3-vl": (QWEN3_VL, BLOCK_FP8, "h100:4", dict(tensor_parallel_size=4)),
    "qwen3 235b": (QWEN3_235B, FP8, "a100:8", dict(tensor_parallel_size=8)),
}


def absent(target):
    """Returns hardware that has no devices. Programs can be lowered for it without its compiler."""
    return Target.parse(target).hardware


def write_config(folder, model, quantization):
    (folder / "config.json").write_text(json.dumps(model | dict(quantization_config=quantization)))
    return folder


def plan_for(folder, model, quantization, target, settings, **more):
    """`target` is a name, "cpu", or hardware."""
    config = engine_config(dict(load_format="dummy") | settings | more)
    hardware = find_hardware(config) if target == "cpu" else target
    hardware = Target.parse(hardware).for_compiler() if isinstance(hardware, str) else hardware
    return Planner(Folder(write_config(folder, model, quantization)), config).plan(hardware)

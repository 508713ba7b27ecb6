"""The whole step at the size of Qwen3-30B-A3B, built by the real compilers. Nothing here is run."""

import functools
import json
import re

import jax
import pytest
from jax.experimental import topologies

from tpu_serve import ConfigError
from tpu_serve.checkpoint.folder import Folder
from tpu_serve.config import EngineConfig
from tpu_serve.ops.backend import choose_backend
from tpu_serve.ops.matmul import grouped_matmul
from tpu_serve.runner.encoder import compile_encoder
from tpu_serve.runner.plan import make_plan
from tpu_serve.runner.step import compile_step
from tpu_serve.sharding.mesh import bytes_per_device
from tpu_serve.weight import Weight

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
    text_config=QWEN3_30B,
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
V5E, V6E, V7X = "v5e:2x2", "v6e:2x2", "tpu7x:2x2x1"
FP8, INT8 = "float", "int"
GB = 10**9


@functools.cache
def devices_of(target):
    return jax.devices()[:4] if target == "cpu" else topologies.get_topology_desc(target, "tpu").devices


@pytest.fixture
def plan_for(tmp_path):
    def plan(target, kind, model=(), **settings):
        config = model if "architectures" in model else QWEN3_30B | dict(model)
        config = dict(config)
        if isinstance(kind, str):
            numbers = dict(num_bits=8, type=kind, strategy="channel")
            group = dict(targets=["Linear"], weights=numbers, input_activations=numbers | dict(strategy="token"))
            config["quantization_config"] = dict(
                quant_method="compressed-tensors", format=f"{kind}-quantized", config_groups=dict(all=group)
            )
        elif kind:
            config["quantization_config"] = kind
        (tmp_path / "config.json").write_text(json.dumps(config))
        settings = dict(load_format="dummy", tensor_parallel_size=len(devices_of(target))) | settings
        return make_plan(Folder(tmp_path), EngineConfig(**settings), devices_of(target))

    return plan


def checked_scratch(plan, bucket):
    """Compiles one bucket, checks what must hold of every program, and returns its scratch."""
    program = compile_step(plan, bucket)
    memory, text = program.memory_analysis(), program.as_text()
    assert memory.alias_size_in_bytes >= bytes_per_device(plan.state)
    assert memory.argument_size_in_bytes == pytest.approx(
        bytes_per_device((plan.weights.replace(vision=None), plan.state)), rel=0.01
    )
    assert memory.temp_size_in_bytes < plan.scratch_bytes
    if plan.backend.kernels == "pallas":
        kernels = set(re.findall(r"%([a-z_]+)[.\w]* = .*custom_call_target=\"tpu_custom_call\"", text))
        assert kernels == {"grouped_matmul", "paged_attention", "write_kv"}
        # Nothing but the write makes a stack of matrices, scales or pages: not even in VMEM, which scratch leaves out.
        depths = f"{plan.family.num_hidden_layers}|{len(plan.stacks.blocks[-1].layers)}"
        stack = rf"%([a-z_-]+)[.\w]* = \w+\[(?:{depths}),\d+,\d+,[\d,]+\]\S* ([a-z-]+)\("
        makers = {name for name, kind in re.findall(stack, text) if kind not in ("parameter", "get-tuple-element")}
        assert makers == {"write_kv"}
    return memory.temp_size_in_bytes


@pytest.mark.parametrize(
    ("target", "kind", "arithmetic"),
    [
        (V5E, FP8, "float8_e4m3b11fnuz weights by bfloat16"),
        (V5E, INT8, "int8 weights by int8"),
        (V6E, FP8, "float8_e4m3b11fnuz weights by bfloat16"),
        (V6E, INT8, "int8 weights by int8"),
        (V7X, FP8, "float8_e4m3fn weights by float8_e4m3fn"),
        (V7X, INT8, "int8 weights by bfloat16"),
    ],
)
def test_the_largest_step_compiles(plan_for, target, kind, arithmetic):
    plan = plan_for(target, kind)
    assert arithmetic in plan.notes[0]
    assert bytes_per_device(plan.weights) * plan.mesh.size < 32 * GB  # a byte for each of 30.5 billion weights
    checked_scratch(plan, plan.limits.tokens)


@pytest.mark.parametrize(
    ("target", "kind"), [(V5E, INT8), (V6E, FP8), (V7X, FP8), ("cpu", FP8), ("cpu", INT8), ("cpu", None)]
)
def test_scratch_grows_with_neither_depth_nor_pool(plan_for, target, kind):
    settings = dict(max_model_len=4096, block_size=64)
    small = plan_for(target, kind, dict(num_hidden_layers=12), kv_cache_memory_bytes=GB // 10, **settings)
    large = plan_for(target, kind, kv_cache_memory_bytes=4 * GB, **settings)
    assert large.paging.pages > 4 * small.paging.pages
    assert checked_scratch(large, 16) < checked_scratch(small, 16) + 10**6


def test_the_xla_kernels_copy_no_stack_on_a_cpu_either(plan_for):
    small, large = (
        plan_for(
            "cpu", FP8, dict(num_hidden_layers=depth), kernels="xla", max_model_len=4096, kv_cache_memory_bytes=size
        )
        for depth, size in [(12, GB // 10), (48, 4 * GB)]
    )
    scratch = [compile_step(plan, 16).memory_analysis().temp_size_in_bytes for plan in (small, large)]
    assert scratch[1] < scratch[0] + 10**6


@pytest.mark.parametrize(
    ("target", "kind", "model", "settings"),
    [
        (V6E, None, GRANITE_HEADS, {}),
        (V5E, FP8, {}, dict(quantize_activations=True, enable_expert_parallel=False)),
        ("v5p:2x2x1", INT8, GRANITE_HEADS, dict(dtype="float32", tensor_parallel_size=1)),
        (V7X, FP8, {}, dict(quantize_activations=False, max_model_len=32768, block_size=64)),  # the largest page table
    ],
)
def test_other_settings_compile(plan_for, target, kind, model, settings):
    checked_scratch(plan_for(target, kind, model, **settings), 256)


@pytest.mark.parametrize("target", [V5E, V6E, V7X])
@pytest.mark.parametrize(
    ("dtype", "block", "has_zeros"),
    [
        ("float8_e4m3fn", 128, False),
        ("int8", 128, False),
        ("int8", 64, True),
        ("int4", None, False),
        ("int4", 128, False),
        ("int4", 128, True),
        ("int4", 32, False),
        ("int4", 32, True),
    ],
)
def test_each_format_compiles_for_a_layers_experts(target, dtype, block, has_zeros):
    device = devices_of(target)[0]
    backend = choose_backend("auto", "tpu", device.device_kind)
    scheme = backend.scheme(dtype, backend.is_fast(dtype) and not has_zeros)

    def array(dtype, *shape):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.sharding.SingleDeviceSharding(device))

    def weight(inputs, outputs):
        values = array(backend.buffer_dtype(scheme.dtype), 48, 32, inputs // (8 if dtype == "int4" else 1), outputs)
        scales = array("float32", 48, 32, inputs // (block or inputs), 1, outputs)
        return Weight(values, scales, scales if has_zeros else None, scheme, array("int32"))

    def experts(x, gate_up, down, sizes):
        return grouped_matmul(grouped_matmul(x, gate_up, sizes, backend, gated=True), down, sizes, backend)

    arguments = (array("bfloat16", 512, 2048), weight(2048, 1536), weight(768, 2048), array("int32", 32))
    program = jax.jit(experts).lower(*arguments).compile()
    assert program.as_text().count('"tpu_custom_call"') == 2
    assert program.memory_analysis().temp_size_in_bytes < 4 * 10**6  # less than the smallest stack of scales


@pytest.mark.parametrize(
    ("target", "kind", "model", "settings", "most_gb"),
    [
        (V6E, BLOCK_FP8, QWEN3_VL, {}, 34),
        (V7X, BLOCK_FP8, GLM_AIR, {}, 114),
        (V5E, AWQ, {}, dict(enable_expert_parallel=False), 24),
    ],
)
def test_other_families_and_formats_compile_and_stay_narrow(plan_for, target, kind, model, settings, most_gb):
    plan = plan_for(target, kind, model, max_num_seqs=8, **settings)
    assert bytes_per_device(plan.weights) * plan.mesh.size < most_gb * GB
    checked_scratch(plan, plan.limits.tokens)


@pytest.mark.parametrize(("target", "devices", "tokens"), [(V5E, 4, 1024), (V6E, 4, 16384), (V7X, 1, 1024)])
def test_the_encoder_compiles(plan_for, target, devices, tokens):
    plan = plan_for(
        target,
        BLOCK_FP8,
        QWEN3_VL,
        tensor_parallel_size=devices,
        mm_processor_kwargs=dict(max_pixels=tokens * 1024),
        max_num_seqs=8,
    )
    program = compile_encoder(plan, plan.imaging, plan.imaging.buckets(plan.paging.max_model_len)[-1])
    memory = program.memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < plan.scratch_bytes < 3 * GB
    assert "grouped_matmul" in program.as_text()


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        (FP8, dict(block_size=16), "SMEM; 128 would do"),
        (None, {}, "raise tensor_parallel_size"),
        (FP8, dict(kv_cache_memory_bytes=10 * GB), "10.00 GB of KV cache"),
    ],
)
def test_what_a_chip_cannot_hold_is_refused(plan_for, kind, settings, named):
    with pytest.raises(ConfigError, match=named):
        plan_for(V5E, kind, **settings)

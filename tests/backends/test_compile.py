"""Programs at the sizes of published models, built by the real compilers. Nothing here is run."""

import re
from collections import Counter
from dataclasses import replace
from functools import partial

import jax
import pytest
from full_size import AWQ, BLOCK_FP8, DEPLOYMENTS, FP8, GB, GLM_AIR, GRANITE_HEADS, INT8, QWEN3_30B, QWEN3_VL, plan_for

from tpu_serve.backends import choose_backend
from tpu_serve.operands.epilogue import SWIGLU
from tpu_serve.operands.weight import Weight, weights_in
from tpu_serve.planning.compiling import compile_programs, encoder_programs, head_programs, step_programs
from tpu_serve.planning.report import describe, summary
from tpu_serve.planning.targets import Target
from tpu_serve.runner.handoff import compile_relay, crosses_hosts
from tpu_serve.runner.self_check import checks_of, compile_check
from tpu_serve.runner.step import compile_step
from tpu_serve.sharding.mesh import bytes_per_device, local_shards

pytestmark = pytest.mark.tpu

V5E, V6E, V7X = "v5e:2x2", "v6e:2x2", "v7x:2x2x1"
KERNELS = ["grouped_matmul", "paged_attention", "routed_experts", "write_kv"]
COLLECTIVE = r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast)(?:-start)?\("


def checked(plan, programs):
    """Compiles them as `plan --compile` does, and compares the compiler's figures with the plan's."""
    texts = []

    def noting_its_text(program):
        built = program.compile()
        texts.append(built.as_text())
        return built

    watched = [program._replace(compile=lambda program=program: noting_its_text(program)) for program in programs]
    compiled = compile_programs(plan, watched, show_progress=False)
    for planned, found in zip(describe(plan).stages, compiled.stages, strict=True):
        assert found.weights == pytest.approx(planned.weights, rel=0.01)
        assert found.kv_cache == pytest.approx(planned.kv_cache, rel=0.01)
        assert 0 < found.scratch < planned.scratch
    return compiled, texts


def assert_no_stack_is_copied(stage, text):
    """Only write_kv may produce a whole weight stack or KV cache, even in VMEM, which scratch does not count."""
    stacks = jax.tree.leaves((weights_in(stage.weights.stack), stage.state.caches))
    shapes = "|".join(",".join(map(str, local_shards(stack).shape)) for stack in stacks if len(stack) > 1)
    stack = rf"%([a-z_-]+)[.\w]* = \w+\[(?:{shapes})\]\S* ([a-z-]+)\("
    makers = {name for name, kind in re.findall(stack, text) if kind not in ("parameter", "get-tuple-element")}
    assert makers == {"write_kv"}


def collectives_of_each_layer(text):
    """Counts the collectives in each loop whose body has the attention kernel, including in all that it calls."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) .*{\n((?:  .*\n)*)}", text, re.MULTILINE))

    def within(name):
        called = set(re.findall(r"%([\w.-]+)", bodies[name])) & bodies.keys() - {name}
        return sum(map(within, called), Counter(re.findall(COLLECTIVE, bodies[name])))

    loops = re.findall(r" while\(.*body=%([\w.-]+)", text)
    return [within(name) for name in loops if "paged_attention" in bodies[name]]


def layers_only(folder, target, quantization, bucket, model=(), devices=4, **settings):
    """Compiles a step without the LM head, and returns the plan, the program's text and its scratch bytes."""
    plan = plan_for(folder, QWEN3_30B | dict(model), quantization, target, settings, tensor_parallel_size=devices)
    (stage,) = plan.stages
    stage = replace(stage, weights=stage.weights.replace(head=None), state=stage.state._replace(sampler=None))
    program = compile_step(plan, stage, bucket)
    memory, text = program.memory_analysis(), program.as_text()
    assert memory.alias_size_in_bytes >= bytes_per_device(stage.state)
    assert memory.argument_size_in_bytes == pytest.approx(bytes_per_device((stage.weights, stage.state)), rel=0.01)
    assert memory.temp_size_in_bytes < stage.scratch_bytes
    if plan.backend.implementation("write_kv").is_pallas:
        assert_no_stack_is_copied(stage, text)
    return plan, text, memory.temp_size_in_bytes


def assert_scratch_is_flat(folder, target, kind, kernels):
    settings = dict(max_model_len=4096, block_size=64, kernels=kernels)
    (shallow, _, small), (deep, _, large) = (
        layers_only(folder, target, kind, 16, dict(num_hidden_layers=depth), kv_cache_memory_bytes=size, **settings)
        for depth, size in [(12, GB // 10), (48, 4 * GB)]
    )
    assert deep.cache_size.num_blocks > 4 * shallow.cache_size.num_blocks
    assert large < small + 10**6


@pytest.mark.parametrize(
    ("name", "bucket", "arithmetic", "most_gb"),
    [
        ("qwen3 fp8", 2048, "float8_e4m3b11fnuz weights by bfloat16", 32),  # a byte for each of 30.5 billion weights
        ("qwen3-vl", 32, "float8_e4m3b11fnuz weights in blocks of 128 by bfloat16", 34),
        ("glm in stages", 16, "float8_e4m3fn weights by float8_e4m3fn", 109),
        ("qwen3 int8", 2048, "int8 weights by int8", 32),
        ("qwen3 235b", 32, "bfloat16 weights by bfloat16", 475),
    ],
)
def test_the_five_deployments(tmp_path, name, bucket, arithmetic, most_gb):
    plan = plan_for(tmp_path, *DEPLOYMENTS[name])
    report = describe(plan)
    assert report.fits and arithmetic in summary(plan)
    assert sum(stage.weights for stage in report.stages) * report.tensor_parallel_size < most_gb * GB
    assert max(stage.scratch for stage in report.stages) < 3 * GB

    largest_image = [program for tokens in plan.image_buckets[-1:] for program in encoder_programs(plan, tokens)]
    compiled, texts = checked(plan, step_programs(plan, bucket) + largest_image + head_programs(plan)[:1])
    assert compiled.kernels == KERNELS
    for stage, text in zip(plan.stages, texts, strict=False):
        assert_no_stack_is_copied(stage, text)
    if report.tensor_parallel_size > 1:
        assert collectives_of_each_layer(texts[0]) == [{"all-reduce": 2}]
        gathered = re.findall(r"= \(?\w+\[([\d,]*)\].* all-gather(?:-start)?\(", texts[0] + texts[-1])
        assert gathered  # sampling gathers each device's best token
        assert all(int(size) <= 256 * report.tensor_parallel_size for shape in gathered for size in shape.split(","))


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_the_five_deployments_with_the_xla_kernels(tmp_path, name):
    plan = plan_for(tmp_path, *DEPLOYMENTS[name], kernels="xla", max_num_batched_tokens=16)
    tower = [program for tokens in plan.image_buckets[:1] for program in encoder_programs(plan, tokens)]
    compiled, _ = checked(plan, step_programs(plan, 16) + tower + head_programs(plan)[:1])
    assert plan.fits and compiled.kernels == []


@pytest.mark.parametrize(("kind", "settings"), [(AWQ, {}), (INT8, dict(devices=1, block_size=256))])
def test_the_xla_kernels_copy_neither_narrow_stacks_nor_a_cache_of_large_blocks(tmp_path, kind, settings):
    *_, scratch = layers_only(tmp_path, V6E, kind, 16, dict(num_hidden_layers=24), kernels="xla", **settings)
    assert scratch < GB // 5  # the smallest stack of experts is 0.45 GB


def test_a_layer_with_shared_and_split_experts_still_has_two_all_reduces(tmp_path):
    plan, text, _ = layers_only(tmp_path, V7X, BLOCK_FP8, 16, GLM_AIR, enable_expert_parallel=False)
    assert bytes_per_device(plan.stages[0].weights) * 4 < 125 * GB  # an expert's 11 blocks are padded to 12
    assert collectives_of_each_layer(text) == [{"all-reduce": 2}]
    assert Counter(re.findall(COLLECTIVE, text)) == {"all-reduce": 5}  # with the dense layer and the embedding


def test_a_stage_has_twelve_programs_and_the_heads_others_compile(tmp_path):
    plan = plan_for(tmp_path, *DEPLOYMENTS["qwen3 235b"])
    head = head_programs(plan)
    assert len(plan.limits.buckets) + len(head) <= 12
    assert 0 < compile_programs(plan, head[-2:], show_progress=False).stages[0].scratch < plan.stages[0].scratch_bytes


def test_the_self_check_and_a_handoff_between_hosts_compile(tmp_path):
    plan = plan_for(tmp_path, QWEN3_30B, FP8, "v6e:4x4", dict(tensor_parallel_size=8, pipeline_parallel_size=2))
    assert crosses_hosts(plan, 1)
    assert Counter(re.findall(COLLECTIVE, compile_relay(plan, 1, 2048).as_text())) == {"collective-permute": 1}
    checks = [check for check in checks_of(plan) if re.search("attention|experts", check.name)]
    assert {check.name.split()[0] for check in checks} == {"paged_attention", "routed_experts"}
    for check in checks:
        assert "tpu_custom_call" in compile_check(check, plan.hardware.devices[0]).as_text()


@pytest.mark.parametrize(
    ("target", "kind", "arithmetic"),
    [
        (V5E, FP8, "float8_e4m3b11fnuz weights by bfloat16"),
        (V6E, INT8, "int8 weights by int8"),
        (V7X, FP8, "float8_e4m3fn weights by float8_e4m3fn"),
        (V7X, INT8, "int8 weights by bfloat16"),
    ],
)
def test_the_largest_step_compiles_for_the_other_chips_and_types(tmp_path, target, kind, arithmetic):
    plan, *_ = layers_only(tmp_path, target, kind, 2048)
    assert arithmetic in summary(plan)


@pytest.mark.parametrize(("target", "kind"), [(V5E, INT8), (V6E, FP8), (V7X, FP8)])
def test_scratch_grows_with_neither_depth_nor_cache(tmp_path, target, kind):
    assert_scratch_is_flat(tmp_path, target, kind, "auto")


@pytest.mark.parametrize(
    ("target", "kind", "model", "settings"),
    [
        (V6E, None, GRANITE_HEADS, dict(kv_cache_dtype="fp8")),
        (V5E, FP8, {}, dict(quantize_activations=True, enable_expert_parallel=False, kv_cache_dtype="fp8")),
        ("v5p:2x2x1", INT8, GRANITE_HEADS, dict(dtype="float32", devices=1)),
        (V7X, FP8, {}, dict(quantize_activations=False, max_model_len=32768, block_size=64, kv_cache_dtype="fp8")),
    ],
)
def test_other_settings_compile(tmp_path, target, kind, model, settings):
    layers_only(tmp_path, target, kind, 256, model, **settings)


def test_four_bit_weights_compile_and_stay_narrow(tmp_path):
    plan, *_ = layers_only(tmp_path, V5E, AWQ, 2048, enable_expert_parallel=False)
    assert bytes_per_device(plan.stages[0].weights) * 4 < 24 * GB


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
    device = Target.parse(target).for_compiler().devices[0]
    backend = choose_backend("auto", "tpu", device.device_kind)
    scheme = backend.scheme(dtype, backend.is_fast(dtype) and not has_zeros)

    def array(dtype, *shape):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.sharding.SingleDeviceSharding(device))

    def weight(inputs, outputs):
        values = array(backend.buffer_dtype(scheme.dtype), 48, 32, inputs // (8 if dtype == "int4" else 1), outputs)
        scales = array("float32", 48, 32, inputs // (block or inputs), 1, outputs)
        return Weight(values, scales, scales if has_zeros else None, scheme, array("int32"))

    routes = array("int32", 256, 8), array("float32", 256, 8)
    experts = jax.jit(partial(backend.routed_experts, epilogue=SWIGLU, rows_per_group=16))
    program = experts.lower(array("bfloat16", 256, 2048), weight(2048, 1536), weight(768, 2048), *routes).compile()
    assert program.as_text().count('"tpu_custom_call"') == 1
    assert program.memory_analysis().temp_size_in_bytes < 4 * 10**6  # less than the smallest stack of scales


@pytest.mark.parametrize(("target", "devices"), [(V5E, 4), (V7X, 1)])
def test_the_encoder_compiles_for_the_other_chips(tmp_path, target, devices):
    settings = dict(tensor_parallel_size=devices, mm_processor_kwargs=dict(max_pixels=2**18))
    plan = plan_for(tmp_path, QWEN3_VL, BLOCK_FP8, target, settings)
    compiled = compile_programs(plan, encoder_programs(plan, plan.image_buckets[-1]), show_progress=False)
    assert compiled.kernels == ["grouped_matmul"]
    assert compiled.bytes_per_device.scratch < plan.stages[0].scratch_bytes < 3 * GB

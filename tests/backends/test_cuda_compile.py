"""Programs at the sizes of published models, built by XLA:GPU and ptxas. Nothing here is run."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from full_size import AWQ, BLOCK_FP8, FP8, GB, GRANITE_HEADS, INT8, ON_GPUS, QWEN3_30B, plan_for

from tpu_serve.backends import xla
from tpu_serve.backends.gpu import GpuBackend
from tpu_serve.backends.reference import REFERENCES
from tpu_serve.devices.cards import CARDS
from tpu_serve.layers.feed_forward import SoftmaxRouter
from tpu_serve.operands.epilogue import SWIGLU
from tpu_serve.operands.weight import Weight, weights_in
from tpu_serve.ops.operation import Check
from tpu_serve.planning.compiling import GPU_CALL, compile_programs, encoder_programs, head_programs, step_programs
from tpu_serve.planning.report import describe
from tpu_serve.planning.targets import Target
from tpu_serve.runner.self_check import checks_of, compile_check
from tpu_serve.runner.step import compile_step
from tpu_serve.sharding.mesh import bytes_per_device, local_shards

pytestmark = pytest.mark.cuda
KERNELS = ["grouped_matmul", "paged_attention", "sort_by_group"]


def kernels_in(text):
    return sorted(set(GPU_CALL.findall(text)))


def kernels_but_quantizing(stage):
    routers = [getattr(stack.feed_forward, "router", None) for stack in stage.weights.stack.kinds]
    return sorted(KERNELS + ["softmax_top_k"] * any(isinstance(router, SoftmaxRouter) for router in routers))


def kernels_for(stage, card):
    schemes = [weight.scheme for weight in weights_in(stage.weights.stack)]
    quantizes = any(scheme.quantize_activations and scheme.dtype in card.fast_8bit for scheme in schemes)
    return sorted(kernels_but_quantizing(stage) + ["quantize_rows"] * quantizes)


def least_copy(stage):
    """The bytes of the smallest thing that must not be copied: one layer of the KV cache, or of a stack of experts."""
    experts = [weight.values for weight in weights_in(stage.weights.stack) if weight.groups > 1]
    return min(bytes_per_device(stack) // len(stack) for stack in (*experts, *stage.state.caches.values()))


def assert_only_the_write_makes_a_stack(stage, text):
    stacks = [weight.values for weight in weights_in(stage.weights.stack)] + [*stage.state.caches.values()]
    shapes = "|".join(",".join(map(str, local_shards(stack).shape)) for stack in stacks)
    makers = set(re.findall(rf"%([a-z_-]+)[.\w]* = \w+\[(?:{shapes})\]\S* ([a-z-]+)\(", text))
    free = ("parameter", "get-tuple-element", "bitcast")
    made = [name for name, kind in makers if kind not in free]
    assert made and all("scatter" in name for name in made), made


@pytest.mark.parametrize("name", ON_GPUS)
def test_the_smallest_and_the_largest_step(tmp_path, name):
    plan = plan_for(tmp_path, *ON_GPUS[name])
    planned = describe(plan)
    assert planned.fits
    for bucket in (plan.limits.buckets[0], plan.limits.buckets[-1]):
        for stage, expected in zip(plan.stages, planned.stages, strict=True):
            program = compile_step(plan, stage, bucket)
            memory, text = program.memory_analysis(), program.as_text()
            assert kernels_in(text) == kernels_for(stage, plan.backend.card)
            assert memory.alias_size_in_bytes >= bytes_per_device(stage.state.caches)
            assert memory.temp_size_in_bytes < expected.scratch
            assert_only_the_write_makes_a_stack(stage, text)
            if bucket == plan.limits.buckets[0]:  # where activations are too small to hide a copy
                assert memory.temp_size_in_bytes < least_copy(stage)


def test_the_compilers_figures_match_the_plans_with_the_largest_image(tmp_path):
    plan = plan_for(tmp_path, *ON_GPUS["qwen3-vl"])
    programs = step_programs(plan, 16) + head_programs(plan) + encoder_programs(plan, plan.image_buckets[-1])
    compiled, planned = compile_programs(plan, programs, show_progress=False), describe(plan).bytes_per_device
    assert compiled.kernels == kernels_but_quantizing(plan.stages[0])
    assert compiled.bytes_per_device.weights == pytest.approx(planned.weights, rel=0.01)
    assert compiled.bytes_per_device.kv_cache == pytest.approx(planned.kv_cache, rel=0.01)
    assert compiled.bytes_per_device.scratch < planned.scratch


def layers_only(folder, target, kind, bucket, model=(), **settings):
    plan = plan_for(folder, QWEN3_30B | dict(num_hidden_layers=6) | dict(model), kind, target, settings)
    (stage,) = plan.stages
    stage = replace(stage, weights=stage.weights.replace(head=None), state=stage.state._replace(sampler=None))
    program = compile_step(plan, stage, bucket)
    assert program.memory_analysis().temp_size_in_bytes < stage.scratch_bytes
    assert_only_the_write_makes_a_stack(stage, program.as_text())
    return stage, program


@pytest.mark.parametrize("card", ["a100", "l4", "h100", "b200"])
@pytest.mark.parametrize(
    ("kind", "model", "settings"),
    [
        (None, GRANITE_HEADS, {}),
        (None, {}, dict(dtype="float32")),
        (FP8, {}, dict(kv_cache_dtype="float32")),
        (BLOCK_FP8, {}, dict(quantize_activations=True)),
        (INT8, {}, dict(kv_cache_dtype="fp8")),
        (BLOCK_FP8, dict(num_hidden_layers=8), {}),  # whose experts are read in pairs
        (AWQ, {}, {}),
        (AWQ | dict(group_size=32), dict(head_dim=256), {}),
    ],
)
def test_each_format_on_each_generation(tmp_path, card, kind, model, settings):
    """The compiler refuses a kernel that needs more shared memory than the card has."""
    for bucket in (16, 2048):
        stage, program = layers_only(tmp_path, f"{card}:1", kind, bucket, model, **settings)
        assert kernels_in(program.as_text()) == kernels_for(stage, CARDS[card])


@pytest.mark.parametrize(("target", "kind"), [("t4:1", FP8), ("t4:1", None), ("t4:1", AWQ), ("h100:1", INT8)])
def test_the_xla_kernels_take_one_expert_at_a_time(tmp_path, target, kind):
    stage, program = layers_only(tmp_path, target, kind, 64, kernels="xla")
    assert not GPU_CALL.findall(program.as_text())
    assert program.memory_analysis().temp_size_in_bytes < min(least_copy(stage), GB // 10)


@pytest.mark.parametrize("implementations", [(), xla.IMPLEMENTATIONS, REFERENCES], ids=["kernel", "xla", "reference"])
def test_every_implementation_rounds_activations_to_fp8(implementations):
    """XLA drops a narrowing and a widening that meet in one fusion, as they do at these widths."""
    hardware = Target.parse("h100:1").for_compiler()
    backend = GpuBackend("gpu", card=hardware.card).preferring(*implementations)
    values, scales = jnp.zeros((2, 4, 84, 96), "float8_e4m3fn"), jnp.zeros((2, 4, 84, 1))
    like = Weight(values, scales, None, backend.scheme("float8_e4m3fn", quantize_activations=True))

    def multiply(key):
        x, weight = jax.random.normal(key, (307, 96)), like.randomized(key, 2, 4).replace(layer=jnp.int32(1))
        x, weight, sizes = jax.lax.optimization_barrier((x, weight, jnp.array([9, 0, 290, 1])))
        return backend.grouped_matmul(x, weight, sizes, epilogue=SWIGLU, rows_per_group=217)

    text = compile_check(Check("rounding", multiply), hardware.devices[0]).as_text()
    assert re.search(r"= f8e4m3fn\[(307|217),96\]\S* convert\(", text)  # all rows, or a tile of them


@pytest.mark.parametrize(("kind", "target", "devices"), [(FP8, "h100:4", 4), (None, "h100:1", 1)])
def test_the_self_check_needs_no_more_than_the_model(tmp_path, kind, target, devices):
    plan = plan_for(tmp_path, QWEN3_30B, kind, target, dict(tensor_parallel_size=devices))
    memory = describe(plan).bytes_per_device
    checks = checks_of(plan)
    assert checks
    for check in checks:
        program = compile_check(check, plan.hardware.devices[0])
        assert GPU_CALL.findall(program.as_text())
        assert program.memory_analysis().temp_size_in_bytes < max(memory.weights, min(memory.kv_cache, 10 * GB))


@pytest.mark.parametrize("name", ["h100:1", "a100:8", "h200:16"])
def test_a_target_has_the_devices_that_the_compiler_knows(name):
    hardware = Target.parse(name).for_compiler()
    assert len(hardware.devices) == hardware.count
    assert hardware.devices[0].device_kind == CARDS[name.partition(":")[0]].name
    assert len({device.process_index for device in hardware.devices}) == -(-hardware.count // 8)
    assert jax.default_backend() == "cpu"

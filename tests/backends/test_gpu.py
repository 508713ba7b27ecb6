"""The GPU path without a GPU or its compiler: interpreted end to end, lowered for CUDA, and planned."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest
import tiny
from formats import Compressed
from full_size import FP8, GB, INT8, ON_GPUS, QWEN3_30B, absent, plan_for, write_config
from models.test_models import CHECKPOINTS, EXACT
from runner.test_self_check import NARROW

from backends.test_cuda_compile import kernels_but_quantizing
from tpu_serve import ConfigError, backends
from tpu_serve.backends.xla import XlaBackend
from tpu_serve.config import engine_config
from tpu_serve.devices.cards import CARDS
from tpu_serve.devices.hardware import find_hardware
from tpu_serve.pallas_kernels.gpu import grouped_matmul, softmax_top_k, sort_by_group
from tpu_serve.planning import targets
from tpu_serve.planning.dry_run import dry_run
from tpu_serve.planning.report import describe
from tpu_serve.planning.targets import Target
from tpu_serve.runner.head import trace_prompt_logprobs, trace_sample
from tpu_serve.runner.hosts import group as hosts
from tpu_serve.runner.self_check import check_kernels, checks_of, run_checks
from tpu_serve.runner.step import trace_step


def cpu_as(card):
    return replace(find_hardware(engine_config({})), card=CARDS[card])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "name", "settings", "said"),
    [
        ("h100", "qwen int8 by tensor", dict(tensor_parallel_size=2), "Pallas kernels for NVIDIA H100"),
        (
            "a100",
            "glm fused, ungrouped, unnormalized, in fp8",
            dict(pipeline_partition=[1, 2]),
            "has no FP8 arithmetic, so FP8 is for the weights only",
        ),
    ],
)
def test_a_model_matches_transformers(tmp_path, monkeypatch, caplog, card, name, settings, said):
    monkeypatch.setattr(hosts, "find_hardware", lambda _: cpu_as(card))
    model = tiny.write(tmp_path, **CHECKPOINTS[name])
    assert tiny.errors(model, model.llm(**settings)).max() < EXACT
    assert caplog.text.count(said) == 1


@pytest.mark.slow
def test_int8_activations_are_the_default_and_close(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(hosts, "find_hardware", lambda _: cpu_as("h100"))
    model = tiny.write(tmp_path, stored=Compressed("int", "channel"))
    assert EXACT < np.median(tiny.errors(model, model.llm(dtype="auto"))) < 0.05
    assert "int8 weights by int8 activations" in caplog.text


@pytest.mark.slow
@pytest.mark.optimized
def test_the_self_check_passes_and_reaches_the_end_of_a_whole_stack(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO")
    plan = plan_for(tmp_path, NARROW | dict(num_hidden_layers=3), None, cpu_as("h100"), {})
    check_kernels(plan)
    assert "match their references in all" in caplog.text

    def wrapping_around(x, weight, *args, real=grouped_matmul.grouped_matmul, **options):
        return real(x, weight.replace(layer=weight.layer % 2), *args, **options)

    monkeypatch.setattr(grouped_matmul, "grouped_matmul", wrapping_around)
    with pytest.raises(ConfigError, match="kernel grouped_matmul is wrong"):
        check_kernels(plan)


def test_the_self_check_names_a_wrong_sort(tmp_path, monkeypatch):
    def off_by_a_row(*args, real=sort_by_group.sort_by_group, **options):
        tokens, places, sizes = real(*args, **options)
        return tokens, places + 1, sizes

    monkeypatch.setattr(sort_by_group, "sort_by_group", off_by_a_row)
    plan = plan_for(tmp_path, NARROW, None, cpu_as("h100"), {})
    with pytest.raises(ConfigError, match="kernel sort_by_group is wrong"):
        run_checks([check for check in checks_of(plan) if "sort" in check.name], plan.hardware.devices[0])


@pytest.mark.parametrize("wrong", [0, 1], ids=["weights", "experts"])
def test_the_self_check_names_a_wrong_router(tmp_path, monkeypatch, wrong):
    def one_reversed(*args, real=softmax_top_k.softmax_top_k, **options):
        return [result[:, ::-1] if index == wrong else result for index, result in enumerate(real(*args, **options))]

    monkeypatch.setattr(softmax_top_k, "softmax_top_k", one_reversed)
    plan = plan_for(tmp_path, NARROW, None, cpu_as("h100"), {})
    with pytest.raises(ConfigError, match="kernel softmax_top_k is wrong"):
        run_checks([check for check in checks_of(plan) if "top_k" in check.name], plan.hardware.devices[0])


def test_the_self_check_tries_the_tiles_of_the_smallest_and_the_largest_step(tmp_path, monkeypatch):
    used = set()

    def noting(x, rows, weight, *others, real=grouped_matmul.choose_tiling):
        tiling = real(x, rows, weight, *others)
        used.update([tiling] * (weight.groups > 1 or tiling.splits > 1))
        return tiling

    monkeypatch.setattr(grouped_matmul, "choose_tiling", noting)
    plan = plan_for(tmp_path, QWEN3_30B, FP8, absent("h100:1"), {})
    for bucket in (plan.limits.buckets[0], plan.limits.buckets[-1]):
        trace_step(plan, plan.stages[0], bucket)
    in_steps = used.copy()
    used.clear()
    for check in checks_of(plan):
        jax.eval_shape(check.run, jax.random.key(0))
    assert {tiling.splits for tiling in in_steps} == {1, 4} and len(in_steps) > 3 and in_steps <= used


def assert_lowers(plan, stage, bucket):
    text = trace_step(plan, stage, bucket).lower(lowering_platforms=("cuda",)).as_text()
    calls = re.findall(r'xla\.gpu\.triton"?\(.* name = "(\w+)".*} : \((.*)\) ->', text)
    assert sorted({kernel for kernel, _ in calls} - {"quantize_rows"}) == kernels_but_quantizing(stage)
    shapes = re.findall(r"tensor<([\dx]+)x(?:u?i8|f8E4M3FN)>", " ".join(types for _, types in calls))
    sizes = [np.prod([int(side) for side in shape.split("x")]) for shape in shapes]
    assert sizes and not [size for size in sizes if 2**31 < size <= 2**32]  # there, Pallas's offsets overflow


@pytest.mark.parametrize("name", ON_GPUS)
def test_the_whole_step_lowers_for_cuda(tmp_path, name):
    model, quantization, target, settings = ON_GPUS[name]
    plan = plan_for(tmp_path, model, quantization, absent(target), settings)
    assert plan.fits
    for stage, bucket in [(plan.stages[0], plan.limits.buckets[0]), (plan.stages[-1], plan.limits.buckets[-1])]:
        assert_lowers(plan, stage, bucket)
    for program in (trace_sample(plan, plan.limits.sample_buckets[-1]), trace_prompt_logprobs(plan)):
        assert "xla.gpu.triton" in program.lower(lowering_platforms=("cuda",)).as_text()


def test_a_lone_stream_has_a_bucket_among_the_twelve_programs(tmp_path):
    limits = plan_for(tmp_path, QWEN3_30B, FP8, absent("h100:1"), {}).limits
    assert limits.buckets[:2] == (2, 32) and len(limits.buckets) + len(limits.sample_buckets) + 1 == 12


def test_no_bytes_overflow_an_offset_at_an_odd_width_or_in_a_huge_step(tmp_path):
    model = QWEN3_30B | dict(num_hidden_layers=8, hidden_size=2047)
    plan = plan_for(tmp_path, model, INT8, absent("b200:1"), dict(max_num_batched_tokens=150_000))
    assert_lowers(plan, plan.stages[0], 150_000)


@pytest.mark.parametrize(
    ("target", "kind", "activations", "reason"),
    [
        ("h100:1", INT8, "int8", "at twice the rate"),
        ("h100:1", FP8, "bfloat16", "these kernels multiply float8_e4m3fn no faster"),
        ("b200:1", FP8, "float8_e4m3fn", "at twice the rate"),
        ("a100:8", FP8, "bfloat16", "has no FP8 arithmetic"),
        ("t4:8", FP8, "bfloat16", "has no FP8 arithmetic"),
    ],
)
def test_the_arithmetic_follows_the_card(tmp_path, target, kind, activations, reason):
    report = dry_run(str(write_config(tmp_path, QWEN3_30B, kind)), engine_config({}), target, False)
    (experts,) = (row for row in report.kernels if row.layer == "experts")
    assert report.fits and experts.arithmetic.endswith(f"by {activations} activations") and reason in experts.reason
    assert experts.kernel.startswith("XLA" if target == "t4:8" else "Pallas Triton")


def test_the_figures_for_an_h100_against_arithmetic_by_hand(tmp_path):
    report = describe(plan_for(tmp_path, QWEN3_30B, FP8, absent("h100:1"), {}))
    experts, attention, table = 48 * 128 * 3 * 2048 * 768, 48 * 2048 * 128 * (32 + 4 + 4 + 32), 151936 * 2048 * 2
    assert report.bytes_per_device.weights == pytest.approx(experts + attention + 2 * table, rel=0.01)
    assert report.bytes_per_device.total == pytest.approx(0.9 * 84.94 * GB, rel=0.001)
    read = experts * 8 / 128 + attention + table + 48 * 2048 * 128 * 2 + 1024 * 48 * 4 * 2 * 128 * 2
    assert report.roofline_bounds[0].tokens_per_second == pytest.approx(3352e9 / read, rel=0.01)


def test_too_few_cards_get_the_least_that_would_do(tmp_path):
    report = dry_run(str(write_config(tmp_path, QWEN3_30B, None)), engine_config({}), "l4:1", False)
    assert not report.fits
    assert [(changes["target"], changes.get("quantization")) for changes in report.alternatives] == [
        ("l4:2", "int8"),
        ("l4:4", None),
    ]


def test_compiling_without_the_compiler_names_the_extra(monkeypatch):
    monkeypatch.setattr(targets, "has_plugin", lambda: False)
    with pytest.raises(ConfigError, match=r"tpu-serve\[cuda\]"):
        Target.parse("h100:1").for_compiler()


def test_every_device_has_a_back_end(monkeypatch, caplog):
    assert backends.choose_backend("auto", "gpu", "AMD Instinct MI300X") == XlaBackend("gpu")
    monkeypatch.setattr(backends, "TRITON", "jax.experimental.pallas.removed")
    assert backends.choose_backend("auto", "gpu", "H100", CARDS["h100"]) == XlaBackend("gpu", card=CARDS["h100"])
    assert "no Pallas kernels for AMD Instinct MI300X" in caplog.text and "no Triton back end" in caplog.text
    with pytest.raises(ConfigError, match="no Pallas kernels for Tesla T4; use kernels='auto'"):
        backends.choose_backend("pallas", "gpu", "Tesla T4", CARDS["t4"])

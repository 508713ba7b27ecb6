"""`tpu-serve plan` and `llm.plan`: the verdict, the advice and the figures."""

import html
import json
import re
import shlex
import sys

import jax
import pytest
from cli.test_cli import COMMAND, execute
from full_size import DEPLOYMENTS, FP8, GB, GLM_AIR, QWEN3_30B, QWEN3_235B, QWEN3_VL, STAGED, write_config

from tpu_serve import CheckpointError, ConfigError
from tpu_serve.checkpoint.files.folder import Folder
from tpu_serve.config import engine_config
from tpu_serve.planning.advice import fitting_plan
from tpu_serve.planning.dry_run import dry_run
from tpu_serve.planning.planner import Planner
from tpu_serve.planning.targets import GENERATIONS, Target


@pytest.fixture
def report_of(tmp_path):
    def report(model, quantization, target, settings=()):
        return dry_run(str(write_config(tmp_path, model, quantization)), engine_config(dict(settings)), target, False)

    return report


@pytest.mark.tpu
@pytest.mark.parametrize(
    ("name", "slice", "devices"),
    [
        ("v6e-8", "v6e:2x4", 8),
        ("v6e-1", "v6e:1x1", 1),
        ("v5litepod-16", "v5e:4x4", 16),
        ("v5e-4", "v5e:2x2", 4),
        ("v5p-8", "v5p:2x2x1", 4),
        ("tpu7x-16", "v7x:2x2x2", 16),
        ("TPU7x:2x2x1", "v7x:2x2x1", 8),
    ],
)
def test_a_target_has_the_devices_that_the_compiler_knows(name, slice, devices):
    hardware = Target.parse(name).for_compiler()
    assert (hardware.name, hardware.count, len(hardware.devices)) == (slice, devices, devices)
    assert hardware.devices[0].device_kind == hardware.device_kind


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("v9:2x2", ", ".join(GENERATIONS)),
        ("", "v6e:2x2"),
        ("v6e-3", "v6e-4, v6e-8"),
        ("v7x:2x2", "v7x:2x2x1"),
        ("v6e", "v6e:2x2"),
        ("h800:1", "a100, l4, h100"),
        ("h100:0", "h100:1, h100:2"),
    ],
)
def test_an_unknown_target_gets_the_known_ones(name, named):
    with pytest.raises(ConfigError, match=named):
        Target.parse(name)


def test_the_figures_against_arithmetic_by_hand(report_of):
    report = report_of(*DEPLOYMENTS["qwen3 fp8"])
    experts, attention, table = 48 * 128 * 3 * 2048 * 768, 48 * 2048 * 128 * (32 + 4 + 4 + 32), 151936 * 2048 * 2
    assert report.bytes_per_device.weights == pytest.approx((experts + attention + 2 * table) / 4, rel=0.01)
    assert report.bytes_per_device.kv_cache == report.kv_cache_tokens * 48 * 2 * 128 * 2
    assert 0 <= 0.9 * 31.25 * 2**30 - report.bytes_per_device.total < report.block_size * 48 * 2 * 128 * 2

    one, many, prefill = report.roofline_bounds
    routers, cache = 48 * 2048 * 128 * 2, 1024 * 48 * 2 * 128 * 2
    read = (experts * 8 / 128 + attention + table) / 4 + routers + cache
    assert one.tokens_per_second == pytest.approx(1638e9 / read, rel=0.01)
    read = (experts + attention + table) / 4 + routers + 256 * cache
    assert many.tokens_per_second == pytest.approx(256 * 1638e9 / read, rel=0.01)
    assert prefill.tokens_per_second < 4 * 918e12 / (2 * (experts * 8 / 128 + attention))
    assert "upper bounds, not measurements" in str(report)


def test_each_kind_of_layer_has_its_arithmetic_and_the_reason(report_of):
    def rows(target, **settings):
        return {row.layer: row for row in report_of(GLM_AIR, FP8, target, settings).kernels}

    fast, slow, told = rows("tpu7x-8"), rows("v6e-8"), rows("tpu7x-8", quantize_activations=False, kernels="xla")
    kinds = "attention projections,dense feed-forward,router,experts,shared experts,head,attention"
    assert list(fast) == kinds.split(",")
    assert (fast["experts"].kernel, told["experts"].kernel) == ("Pallas routed_experts", "XLA grouped_matmul")
    assert "by float8_e4m3fn" in fast["experts"].arithmetic and "twice the rate" in fast["experts"].reason
    assert "by bfloat16" in slow["experts"].arithmetic and "no faster" in slow["experts"].reason
    assert (told["experts"].reason, fast["head"].reason) == (
        "quantize_activations is false",
        "the weights are not quantized",
    )


@pytest.mark.parametrize(
    ("target", "quantization", "narrow"),
    [("v6e-4", "int8", "int8"), ("tpu7x-8", "fp8", "float8_e4m3fn"), ("h100:1", "int8", "int8")],
)
def test_quantizing_while_loading_is_for_the_weights_only_unless_asked(report_of, target, quantization, narrow):
    def activations(**settings):
        report = report_of(QWEN3_30B | dict(num_hidden_layers=2), None, target, settings)
        return {
            row.arithmetic.split()[-2] for row in report.kernels if row.layer in ("experts", "attention projections")
        }

    assert activations(quantization=quantization) == {"bfloat16"}
    assert activations(quantization=quantization, quantize_activations=True) == {narrow}


@pytest.mark.parametrize(
    ("model", "target", "settings", "layout"),
    [
        (QWEN3_30B, "v6e-8", {}, (8, 1)),
        (QWEN3_30B, "v6e-8", dict(pipeline_parallel_size=2), (4, 2)),
        (QWEN3_30B, "v5e-64", {}, (32, 2)),  # it has 32 heads
        (QWEN3_235B, "v7x:2x2x2", {}, (16, 1)),
        (QWEN3_235B, "v6e-32", dict(gpu_memory_utilization=0.7), (16, 2)),  # whose KV heads have fewer copies
    ],
)
def test_a_layout_is_proposed(report_of, model, target, settings, layout):
    report = report_of(model, None, target, settings)
    assert (report.tensor_parallel_size, len(report.pipeline_partition)) == layout
    assert report.fits and report.max_model_len == model["max_position_embeddings"]


@pytest.mark.parametrize(
    ("model", "quantization", "target", "settings", "changed"),
    [
        (GLM_AIR, FP8, "v6e:2x2", dict(tensor_parallel_size=1, **STAGED), ["pipeline_partition", "target"]),
        (QWEN3_30B, None, "v5e-4", {}, ["quantization", "target"]),
        (QWEN3_30B, FP8, "v6e-4", dict(tensor_parallel_size=1), ["tensor_parallel_size", "target"]),
        (QWEN3_235B, None, "v6e-8", {}, ["target", "target"]),
        (QWEN3_30B, None, "v6e-4", dict(tensor_parallel_size=1), ["tensor_parallel_size", "target"]),
        (QWEN3_30B, FP8, "v6e-4", dict(max_num_batched_tokens=200000), ["max_num_batched_tokens"]),
        (
            QWEN3_VL,
            FP8,
            "v5e-8",
            dict(max_model_len=262144, gpu_memory_utilization=0.5),
            ["max_model_len", "gpu_memory_utilization", "target"],
        ),
        (
            QWEN3_235B,
            FP8,
            "v6e-16",
            dict(tensor_parallel_size=16, max_model_len=262144, gpu_memory_utilization=0.7),
            ["max_model_len", "tensor_parallel_size", "gpu_memory_utilization", "target"],
        ),
        (QWEN3_30B, FP8, "v5e-4", dict(kv_cache_memory_bytes=10 * GB), ["kv_cache_memory_bytes", "target"]),
    ],
)
def test_what_does_not_fit_gets_settings_that_do(report_of, model, quantization, target, settings, changed):
    report = report_of(model, quantization, target, settings)
    assert not report.fits and [next(iter(changes)) for changes in report.alternatives] == changed
    for changes in report.alternatives:
        followed = settings | changes
        again = report_of(model, quantization, followed.pop("target", target), followed)
        assert again.fits and again.bytes_per_device.total <= again.usable_bytes


@pytest.mark.parametrize(
    ("quantization", "settings", "named"),
    [
        (FP8, dict(block_size=8), "power of two from 16 here; 128 would do"),
        (None, {}, "would fit with quantization='int8'"),
        (FP8, dict(kv_cache_memory_bytes=10 * GB), "10.00 GB of KV cache"),
        (FP8, dict(tensor_parallel_size=8), "v5e:2x2 has 4 tpu device"),
    ],
)
def test_start_up_refuses_what_a_chip_cannot_hold(tmp_path, quantization, settings, named):
    config = engine_config(dict(load_format="dummy", tensor_parallel_size=4) | settings)
    planner = Planner(Folder(write_config(tmp_path, QWEN3_30B, quantization)), config)
    with pytest.raises(ConfigError, match=named):
        fitting_plan(planner, Target.parse("v5e-4").hardware)


def test_several_hosts_must_use_every_device_and_one_host_is_told_if_it_does_not(report_of):
    for settings in (dict(pipeline_parallel_size=3), dict(tensor_parallel_size=4)):
        with pytest.raises(ConfigError, match="v6e:4x4 has 16 devices on several hosts, and must use all"):
            report_of(QWEN3_30B, FP8, "v6e:4x4", settings)
    assert "uses 4 of the 8 devices" in str(report_of(QWEN3_30B, FP8, "v6e:2x4", dict(tensor_parallel_size=4)))


def test_the_command_needs_no_tpu_compiler_and_names_the_stage_that_is_too_large(tmp_path):
    program = "import sys; sys.modules['libtpu'] = None; from tpu_serve.cli.main import main; sys.exit(main())"
    flags = shlex.split("-tp 1 -pp 4 --pipeline-partition 3,8,27,8 --max-model-len 8192 --max-num-seqs 512")
    command = [sys.executable, "-c", program, "plan", write_config(tmp_path, GLM_AIR, FP8), *flags]
    status, out, err = execute(*command, "--target", "v6e:2x2", "--json")
    assert (status, json.loads(out)["fits"], err.count("\n")) == (2, False, 1)
    assert "stage 2 (layers 11 to 37) would hold 63.33 GB of weights" in err
    status, out, err = execute(*command, "--target", "v7x:2x2x1")
    assert (status, err) == (0, "") and out.startswith("Fits v7x:2x2x1") and "config.json alone" in out
    status, _, err = execute(*command, "--target", "v7x:2x2x1", "--compile")
    assert status == 2 and "tpu-serve[tpu]" in err


@pytest.mark.tpu
def test_the_command_compiles_every_program(qwen_fp8):
    flags = ["--target=v6e-4", "-pp=2", "--max-num-batched-tokens=16", "--compile", "--json"]
    status, out, err = execute(COMMAND, "plan", qwen_fp8.folder, *flags)
    assert status == 0, err
    report = json.loads(out)
    assert (report["fits"], report["tensor_parallel_size"], report["pipeline_partition"]) == (True, 2, [1, 1])
    assert report["compiled"]["kernels"] == ["grouped_matmul", "paged_attention", "routed_experts", "write_kv"]
    assert report["compiled"]["programs"] == 2 + 2  # the stages, one sampler, and the prompt logprobs
    assert report["compiled"]["checks"] == 9  # of attention, and of six matrices, the experts' twice
    for planned, found in zip(report["stages"], report["compiled"]["stages"], strict=True):
        assert 0 < found["scratch"] <= planned["scratch"]


def test_headers_are_checked_where_there_are_any(qwen, tmp_path):
    model = qwen.edited(tmp_path / "model", tensors=lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(CheckpointError, match=r"model\.norm\.weight"):
        dry_run(str(model.folder), engine_config({}), "v6e-4", False)


def test_an_llms_plan_is_the_commands_and_is_what_it_holds(qwen):
    settings = dict(dtype="float32", max_model_len=64, tensor_parallel_size=2, pipeline_parallel_size=2)
    with qwen.llm(**settings) as llm:
        assert llm.plan == dry_run(str(qwen.folder), llm._engine.config, None, False)
        for planned, stage in zip(llm.plan.stages, llm._engine.runner.worker.stages, strict=True):
            held = [jax.tree.leaves(part) for part in ((stage.weights, stage.head), stage.state.caches)]
            sizes = [sum(array.addressable_shards[0].data.nbytes for array in part) for part in held]
            assert sizes == [planned.weights, planned.kv_cache]


def test_a_notebook_gets_tables_and_a_bar_for_each_stage(report_of):
    report = report_of(*DEPLOYMENTS["glm in stages"])
    report.notes.append("Skipped <script>.weight")  # a tensor's name is a stranger's text
    page = report._repr_html_()
    assert "<script>" not in page and html.escape("<script>") in page
    widths = [float(width) for width in re.findall(r'title="weights: [^"]*" style="width:([\d.]+)%', page)]
    assert widths == pytest.approx([100 * stage.weights / report.usable_bytes for stage in report.stages], abs=0.01)

"""Programs at the sizes of published models, as far as they go without the TPU compiler."""

import re

import pytest
from full_size import AWQ, DEPLOYMENTS, FP8, INT8, QWEN3_30B, absent, plan_for

from backends.test_compile import KERNELS, assert_scratch_is_flat
from tpu_serve.runner.head import trace_prompt_logprobs, trace_sample
from tpu_serve.runner.step import trace_step

CASES = DEPLOYMENTS | {
    "awq with an fp8 cache": (QWEN3_30B, AWQ, "v5e:2x2", dict(tensor_parallel_size=4, kv_cache_dtype="fp8")),
}


def lowered(traced):
    return traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("name", CASES)
def test_the_whole_step_lowers_for_tpus(tmp_path, name):
    model, quantization, target, settings = CASES[name]
    plan = plan_for(tmp_path, model, quantization, absent(target), settings)
    for stage, bucket in [(plan.stages[0], plan.limits.buckets[0]), (plan.stages[-1], plan.limits.buckets[-1])]:
        text = lowered(trace_step(plan, stage, bucket))
        assert sorted(set(re.findall(r'kernel_name = "(\w+)"', text))) == KERNELS
        assert f"x{bucket}x8xi32>" not in text.replace(f"<1x{bucket}x8xi32>", "")  # the routes, which no one asked for


def test_a_stage_has_twelve_programs_and_sampling_sorts_nothing(tmp_path):
    model, quantization, target, settings = DEPLOYMENTS["qwen3 235b"]
    plan = plan_for(tmp_path, model, quantization, absent(target), settings)
    assert len(plan.limits.buckets) + len(plan.limits.sample_buckets) + 1 <= 12
    for text in map(lowered, (trace_sample(plan, plan.limits.sample_buckets[-1]), trace_prompt_logprobs(plan))):
        assert "grouped_matmul" in text and "stablehlo.sort" not in text


@pytest.mark.parametrize(("kind", "kernels"), [(FP8, "auto"), (INT8, "auto"), (None, "auto"), (FP8, "xla")])
def test_on_a_cpu_scratch_grows_with_neither_depth_nor_cache(tmp_path, kind, kernels):
    assert_scratch_is_flat(tmp_path, "cpu", kind, kernels)

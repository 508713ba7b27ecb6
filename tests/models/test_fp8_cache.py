"""The KV cache in FP8, against transformers with keys and values that compressed-tensors has rounded."""

import copy

import numpy as np
import pytest
import tiny
import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from full_size import FP8, QWEN3_30B, absent, plan_for

from tpu_serve import CheckpointError
from tpu_serve.sharding.mesh import bytes_per_device

# By layer, of keys and of values. The smallest saturate, and the second layer has one for each head.
SCALES = [(torch.tensor(0.03), torch.tensor([0.004])), (torch.tensor([[[0.9]], [[0.005]]]), torch.tensor([7.0, 0.07]))]


def with_scales(model, folder, names, scales=SCALES):
    def add(tensors):
        for layer, own in enumerate(scales):
            tensors |= {f"model.layers.{layer}.self_attn.{n}": s.clone() for n, s in zip(names, own, strict=False)}

    def rounded(states, scale):
        arguments, each = QuantizationArgs(num_bits=8, type="float"), scale.flatten().expand(2)
        return torch.stack([fake_quantize(states[:, h], each[h, None], None, arguments) for h in range(2)], dim=1)

    def attention(module, queries, keys, values, *others, **named):
        keys, values = map(rounded, (keys, values), scales[module.layer_idx])
        return transformers.AttentionInterface()["sdpa"](module, queries, keys, values, *others, **named)

    reference = copy.deepcopy(model.reference)
    transformers.AttentionInterface.register("rounded", attention)
    reference.set_attn_implementation("rounded")
    return tiny.Tiny(model.edited(folder, tensors=add).folder, reference)


def assert_matches(model, plain, llm):
    """A rare key falls on the other side of a rounding step and moves the rest of its prompt, hence the median."""
    errors = tiny.errors(model, llm, lengths=(37, 36, 35, 20, 5))
    assert np.median(errors) < 1e-4 and errors.max() < 0.02 and np.median(tiny.errors(plain, llm)) > 0.005


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        (("k_scale", "v_scale"), dict(tensor_parallel_size=4)),
        (("k_proj.k_scale", "v_proj.v_scale"), dict(kernels="pallas")),
        (("k_proj.output_scale", "v_proj.output_scale"), dict(pipeline_parallel_size=2)),
    ],
)
def test_the_checkpoints_scales_are_used(qwen_fp8, tmp_path, caplog, names, settings):
    caplog.set_level("INFO")
    model = with_scales(qwen_fp8, tmp_path / "model", names)
    assert_matches(model, qwen_fp8, model.llm(kv_cache_dtype="fp8", **settings))
    assert "scale" not in caplog.text


@pytest.mark.parametrize(("names", "scale"), [(["kv_scale"], 0.01), ([], 1.0)])
def test_one_scale_for_both_or_none(qwen, tmp_path, caplog, names, scale):
    caplog.set_level("INFO")
    model = with_scales(qwen, tmp_path / "model", names, [[torch.tensor(scale)] * 2] * 2)
    assert_matches(model, qwen, model.llm(kv_cache_dtype="fp8_e4m3"))
    assert ("2 layer(s) lack scales" in caplog.text) == (not names)


@pytest.mark.parametrize(
    ("scale", "message"), [(torch.tensor(0.0), "k_scale is not a positive"), (torch.ones(3), "k_scale has the shape")]
)
def test_bad_scales_are_named(qwen, tmp_path, scale, message):
    with pytest.raises(CheckpointError, match=message):
        with_scales(qwen, tmp_path / "model", ["k_scale"], [[scale]]).llm(kv_cache_dtype="fp8")


def test_a_token_takes_half_with_one_kv_head_a_device(tmp_path):
    wide, narrow = (
        plan_for(tmp_path, QWEN3_30B, FP8, absent("v6e:2x2"), dict(tensor_parallel_size=4, kv_cache_dtype=dtype))
        for dtype in ("auto", "fp8")
    )
    assert bytes_per_device(narrow.stages[0].state.caches) == narrow.cache_size.tokens * 48 * 2 * 128
    assert narrow.cache_size.tokens == pytest.approx(2 * wide.cache_size.tokens, rel=1e-3)

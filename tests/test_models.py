"""Each family, format, mesh and back end, end to end against transformers."""

import json

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

EXACT = 1e-4
CHECKPOINTS = {
    "qwen": dict(),
    "qwen fused, in float32": dict(fused=True, dtype=torch.float32),
    "qwen with dense layers and biases, in float16": dict(
        num_hidden_layers=6,
        decoder_sparse_step=2,
        mlp_only_layers=[3],
        attention_bias=True,
        norm_topk_prob=False,
        dtype=torch.float16,
    ),
    "qwen fp8 by channel": dict(numbers=("float", "channel")),
    "qwen fp8 by tensor": dict(numbers=("float", "tensor")),
    "qwen int8 by channel, one layer plain": dict(numbers=("int", "channel"), num_hidden_layers=3, plain=r"layers\.0"),
    "qwen int8 by tensor": dict(numbers=("int", "tensor")),
    "granite": dict(family="granitemoe"),
    "granite as transformers holds it": dict(family="granitemoe", fused=True, tie_word_embeddings=False),
    "granite int8 by channel": dict(family="granitemoe", numbers=("int", "channel")),
    "granite fp8 by tensor": dict(family="granitemoe", numbers=("float", "tensor")),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_matches_transformers(tmp_path, name):
    model = tiny.write(tmp_path, **CHECKPOINTS[name])
    assert tiny.errors(model, model.llm()).max() < EXACT


@pytest.mark.parametrize(
    ("name", "devices", "expert_parallel"),
    [
        ("qwen fp8 by channel", 2, True),
        ("qwen fp8 by channel", 4, True),
        ("qwen int8 by tensor", 4, False),
        ("granite int8 by channel", 2, False),
        ("granite", 3, True),
        ("qwen with dense layers and biases, in float16", 8, True),
    ],
)
def test_on_several_devices(tmp_path, name, devices, expert_parallel):
    model = tiny.write(tmp_path, **CHECKPOINTS[name])
    llm = model.llm(tensor_parallel_size=devices, enable_expert_parallel=expert_parallel)
    assert tiny.errors(model, llm).max() < EXACT


def test_kv_heads_that_do_not_divide(tmp_path):
    model = tiny.write(tmp_path, num_key_value_heads=3)
    assert tiny.errors(model, model.llm(tensor_parallel_size=2)).max() < EXACT


@pytest.mark.parametrize(
    ("kernels", "name", "devices"),
    [
        ("pallas", "granite", 1),
        ("pallas", "qwen fp8 by channel", 1),
        ("pallas", "qwen int8 by tensor", 4),
        ("xla", "granite", 1),
        ("xla", "qwen fp8 by channel", 2),
    ],
)
def test_other_kernels(tmp_path, caplog, kernels, name, devices):
    model = tiny.write(tmp_path, **CHECKPOINTS[name])
    assert tiny.errors(model, model.llm(kernels=kernels, tensor_parallel_size=devices)).max() < EXACT
    assert f"{kernels} kernels" in caplog.text.lower()


@pytest.mark.parametrize(
    "settings", [dict(dtype="auto"), dict(kv_cache_dtype="bfloat16"), dict(dtype="auto", kernels="pallas")]
)
def test_bfloat16_is_close(qwen, settings):
    assert EXACT < np.median(tiny.errors(qwen, qwen.llm(**settings))) < 0.03


@pytest.mark.parametrize(("kind", "kernels"), [("int", "auto"), ("float", "auto"), ("int", "pallas")])
def test_quantized_activations_are_close(tmp_path, kind, kernels):
    model = tiny.write(tmp_path, numbers=(kind, "channel"))
    bound = 0.05 if kind == "int" else 0.15  # e4m3 has three bits of mantissa
    assert EXACT < np.median(tiny.errors(model, model.llm(quantize_activations=True, kernels=kernels))) < bound


@pytest.mark.parametrize(
    ("quantization", "dtype", "limit"), [("int8", torch.int8, 127), ("fp8", torch.float8_e4m3fn, 448)]
)
def test_quantizing_while_loading(tmp_path, quantization, dtype, limit):
    """Each projection is rounded by output channel over its whole width, however the mesh then cuts it."""
    model = tiny.write(tmp_path, "granitemoe")
    for name, tensor in model.reference.requires_grad_(False).named_parameters():
        if "_proj" in name:
            scale = tensor.abs().amax(-1, keepdim=True) / limit
            tensor.copy_(
                ((tensor / scale).round() if dtype == torch.int8 else tensor / scale).to(dtype).float() * scale
            )
    llm = model.llm(quantization=quantization, tensor_parallel_size=2, enable_expert_parallel=False)
    assert tiny.errors(model, llm).max() < EXACT


def test_untidy_sharded_folder_in_older_spelling(tmp_path, qwen_fp8):
    def older(config):
        config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
        config["num_experts"] = config.pop("num_local_experts", None) or config["num_experts"]
        config["compression_config"] = config.pop("quantization_config")

    model = qwen_fp8.edited(tmp_path / "my model [v2]", older)
    folder = model.folder
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.k_scale"] = torch.ones(1)
    tensors["model.layers.0.self_attn.q_proj.weight_zero_point"] = torch.zeros(384, 1, dtype=torch.int8)
    shard_of = {name: f"part-{i % 3}.safetensors" for i, name in enumerate(sorted(tensors))}
    for shard in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == shard}, tmp_path / shard)
        (folder / shard).symlink_to(tmp_path / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps(dict(weight_map=shard_of)))
    assert tiny.errors(model, model.llm(quantization="fp8")).max() < EXACT


def test_dummy_weights_need_only_a_config(tmp_path, qwen_fp8, caplog):
    (tmp_path / "config.json").write_bytes((qwen_fp8.folder / "config.json").read_bytes())
    llm = tiny.Tiny(tmp_path, None).llm(load_format="dummy", skip_tokenizer_init=True, tensor_parallel_size=2)
    output = tiny.run(llm, [[1, 2, 3]], logprobs=0)[0].outputs[0]
    assert len(output.token_ids) == 8
    assert -8 * np.log(tiny.VOCAB) < output.cumulative_logprob < 0
    assert "float8_e4m3fn weights" in caplog.text

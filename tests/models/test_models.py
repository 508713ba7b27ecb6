"""Each family, format, mesh and back end, end to end against transformers."""

import json

import numpy as np
import pytest
import tiny
import torch
from formats import Compressed
from safetensors.torch import load_file, save_file

from tpu_serve import CheckpointError
from tpu_serve.checkpoint.files.folder import Folder
from tpu_serve.models import parse_family

EXACT = 1e-4
SCALED = dict(rope_theta=500.0, factor=4.0, original_max_position_embeddings=128)
LLAMA3 = SCALED | dict(rope_type="llama3", low_freq_factor=1.5, high_freq_factor=9.0)
YARN = SCALED | dict(rope_type="yarn")
YARN_OPTIONS = dict(beta_fast=8.0, beta_slow=2.0, truncate=False, mscale=2.0, mscale_all_dim=0.5)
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
    "qwen fp8 by channel": dict(stored=Compressed("float", "channel")),
    "qwen fp8 by tensor": dict(stored=Compressed("float", "tensor")),
    "qwen int8 by channel, one layer plain": dict(
        stored=Compressed("int", "channel"), num_hidden_layers=3, plain=r"layers\.0"
    ),
    "qwen int8 by tensor": dict(stored=Compressed("int", "tensor")),
    "glm": dict(family="glm4_moe"),
    "glm fused, ungrouped, unnormalized, in fp8": dict(
        family="glm4_moe",
        fused=True,
        n_group=1,
        topk_group=1,
        norm_topk_prob=False,
        stored=Compressed("float", "channel"),
    ),
    "mixtral": dict(family="mixtral"),
    "mixtral as transformers holds it": dict(family="mixtral", fused=True),
    "qwen3-vl without an image": dict(family="qwen3_vl_moe"),
    "llama 3": dict(family="llama", attention_bias=True, rope_parameters=LLAMA3),
    "qwen2 with yarn": dict(family="qwen2", tie_word_embeddings=True, rope_parameters=YARN),
    "qwen3 with yarn's options": dict(family="qwen3", rope_parameters=YARN | YARN_OPTIONS),
    "granite": dict(family="granitemoe"),
    "granite as transformers holds it": dict(family="granitemoe", fused=True, tie_word_embeddings=False),
    "granite int8 by channel": dict(family="granitemoe", stored=Compressed("int", "channel")),
    "granite fp8 by tensor": dict(family="granitemoe", stored=Compressed("float", "tensor")),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_matches_transformers(tmp_path, name):
    model = tiny.write(tmp_path, **CHECKPOINTS[name])
    assert tiny.errors(model, model.llm()).max() < EXACT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "devices", "expert_parallel"),
    [
        ("qwen fp8 by channel", 2, True),
        ("qwen fp8 by channel", 4, True),
        ("qwen int8 by tensor", 4, False),
        ("granite int8 by channel", 2, False),
        ("granite", 3, True),
        ("glm", 4, True),
        ("glm", 2, False),
        ("qwen with dense layers and biases, in float16", 8, True),
    ],
)
def test_on_several_devices(tmp_path, name, devices, expert_parallel):
    model = tiny.write(tmp_path, **CHECKPOINTS[name])
    llm = model.llm(tensor_parallel_size=devices, enable_expert_parallel=expert_parallel)
    assert tiny.errors(model, llm).max() < EXACT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("glm fused, ungrouped, unnormalized, in fp8", dict(pipeline_partition=[2, 1], tensor_parallel_size=3)),
        ("granite int8 by channel", dict(pipeline_parallel_size=2, kernels="pallas")),
        ("qwen with dense layers and biases, in float16", dict(pipeline_parallel_size=4, tensor_parallel_size=2)),
    ],
)
def test_in_stages(tmp_path, name, settings):
    model = tiny.write(tmp_path, **CHECKPOINTS[name])
    assert tiny.errors(model, model.llm(**settings)).max() < EXACT


def test_kv_heads_that_do_not_divide(tmp_path):
    model = tiny.write(tmp_path, num_key_value_heads=3)
    assert tiny.errors(model, model.llm(tensor_parallel_size=2)).max() < EXACT


@pytest.mark.slow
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
@pytest.mark.optimized
def test_bfloat16_is_close(qwen, settings):
    assert EXACT < np.median(tiny.errors(qwen, qwen.llm(**settings))) < 0.03


@pytest.mark.parametrize(("kind", "kernels"), [("int", "auto"), ("float", "auto"), ("int", "pallas")])
def test_quantized_activations_are_close(tmp_path, kind, kernels):
    model = tiny.write(tmp_path, stored=Compressed(kind, "channel"))
    bound = 0.05 if kind == "int" else 0.15  # e4m3 has three bits of mantissa
    assert EXACT < np.median(tiny.errors(model, model.llm(quantize_activations=True, kernels=kernels))) < bound


@pytest.mark.parametrize(("quantization", "dtype"), [("int8", torch.int8), ("fp8", torch.float8_e4m3fn)])
def test_quantizing_while_loading(tmp_path, quantization, dtype):
    """Each projection is rounded by output channel over its whole width, however the mesh then cuts it."""
    model = tiny.write(tmp_path, "granitemoe")
    for name, tensor in model.reference.requires_grad_(False).named_parameters():
        if "_proj" in name:
            tensor.copy_(tiny.rounded_rows(tensor, dtype))
    llm = model.llm(quantization=quantization, tensor_parallel_size=2, enable_expert_parallel=False)
    assert tiny.errors(model, llm).max() < EXACT


def test_a_tied_table_that_is_stored_as_the_head(tmp_path):
    def rename(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    model = tiny.write(tmp_path / "tied", "llama", tie_word_embeddings=True).edited(tmp_path / "head", tensors=rename)
    assert tiny.errors(model, model.llm(), [12]).max() < EXACT
    with pytest.raises(CheckpointError, match=r"embed_tokens\.weight is missing"):
        model.edited(tmp_path / "untied", lambda config: config.update(tie_word_embeddings=False)).llm()


def test_untidy_sharded_folder_in_older_spelling(tmp_path, qwen_fp8):
    def older(config):
        config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
        config["num_experts"] = config.pop("num_local_experts", None) or config["num_experts"]
        config["compression_config"] = config.pop("quantization_config")

    model = qwen_fp8.edited(tmp_path / "my model [v2]", older)
    folder = model.folder
    for name in ("config.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text(), encoding="utf-8-sig")
    tensors = load_file((folder / "model.safetensors").rename(folder / "stray.safetensors"))
    tensors["model.layers.0.self_attn.k_scale"] = torch.ones(1)
    tensors["model.layers.0.self_attn.q_proj.weight_zero_point"] = torch.zeros(384, 1, dtype=torch.int8)
    (folder / "._model.safetensors").write_bytes(b"left by macOS")
    shard_of = {name: f"part-{i % 3}.safetensors" for i, name in enumerate(sorted(tensors))}
    for shard in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == shard}, tmp_path / shard)
        (folder / shard).symlink_to(tmp_path / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps(dict(weight_map=shard_of)))
    assert tiny.errors(model, model.llm(quantization="fp8")).max() < EXACT


@pytest.mark.parametrize("name", ["glm", "qwen2 with yarn", "qwen3-vl without an image"])
def test_configs_as_transformers_4_wrote_them(tmp_path, name):
    def older(config):
        config = config.get("text_config", config)
        rope = config.pop("rope_parameters")
        config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        config |= dict(rope_scaling=rope | dict(type=rope.pop("rope_type")), torch_dtype=config.pop("dtype", None))
        config["rope_scaling"].pop("rope_type", None)

    model = tiny.write(tmp_path / "new", **CHECKPOINTS[name])
    configs = [
        json.loads((each.folder / "config.json").read_text()) for each in (model, model.edited(tmp_path / "old", older))
    ]
    assert configs[0] != configs[1] and parse_family(configs[0]) == parse_family(configs[1])


def test_an_index_from_an_earlier_save_is_passed_over(tmp_path, qwen):
    folder = qwen.edited(tmp_path / "model").folder
    (folder / "model.safetensors.index.json").write_text(json.dumps(dict(weight_map=dict(a="old.safetensors"))))
    assert list(Folder(folder).weight_files()) == ["model.safetensors"]


def test_the_context_follows_yarn_and_a_sliding_window(qwen):
    config = json.loads((qwen.folder / "config.json").read_text())
    assert parse_family(config | dict(rope_scaling=dict(type="yarn", factor=4))).context_length == 2048
    assert parse_family(config | dict(architectures=["MixtralForCausalLM"], sliding_window=99)).context_length == 99


def test_dummy_weights_need_only_a_config(tmp_path, qwen_fp8, caplog):
    (tmp_path / "config.json").write_bytes((qwen_fp8.folder / "config.json").read_bytes())
    llm = tiny.Tiny(tmp_path, None).llm(load_format="dummy", skip_tokenizer_init=True, tensor_parallel_size=2)
    output = tiny.run(llm, [[1, 2, 3]], logprobs=0)[0].outputs[0]
    assert len(output.token_ids) == 8
    assert -8 * np.log(tiny.VOCAB) < output.cumulative_logprob < 0
    assert "float8_e4m3fn weights" in caplog.text

"""Tests that each mistake in a checkpoint, a setting or a request gets a short tpu-serve error that names its cause."""

import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from servers import COMMAND

from tpu_serve import LLM, CheckpointError, ConfigError, RequestError, SamplingParams

Q_PROJ, EXPERT = "model.layers.1.self_attn.q_proj.weight", "model.layers.0.mlp.experts.7.up_proj.weight"
ROTATED = dict(
    config_groups=dict(R1=dict(apply=[dict(location="weight_input")]), R3=dict(apply=[dict(location="k_cache")]))
)


def refusal(kind, action):
    """Returns the message of the error that `action` must raise, after checking that it is short."""
    with pytest.raises(kind) as caught:
        action()
    assert len(str(caught.value)) < 2000
    return str(caught.value)


def weights(config):
    return config["quantization_config"]["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda c: c.update(architectures=["MambaForCausalLM"]), "'MambaForCausalLM' is not supported"),
        (lambda c: c.pop("architectures"), "architectures"),
        (lambda c: c.pop("hidden_size"), "hidden_size is missing"),
        (lambda c: c.pop("rope_parameters"), "rope_theta is missing"),
        (lambda c: c.update(num_hidden_layers="two"), "num_hidden_layers"),
        (lambda c: c.update(num_hidden_layers=1), "model.layers.1.input_layernorm.weight is not part of this model"),
        (lambda c: c.update(num_experts_per_tok=11), "num_experts_per_tok"),
        (lambda c: c.update(hidden_act="gelu"), "gelu"),
        (lambda c: c.update(use_sliding_window=True), "use_sliding_window"),
        (lambda c: c.update(rope_scaling=dict(rope_type="longrope", factor=4)), "longrope"),
        (lambda c: c.pop("quantization_config"), "is float8_e4m3fn"),
        (lambda c: c.update(quantization_config=dict(quant_method="bitsandbytes")), "bitsandbytes"),
        (lambda c: c["quantization_config"].update(format="nvfp4-pack-quantized"), "nvfp4-pack-quantized"),
        (lambda c: c.update(rope_scaling=dict(type="yarn")), "needs a factor"),
        (lambda c: c.update(auto_map=dict(AutoModel="own.Model"), model_type="own"), "remote code"),
        (
            lambda c: c["quantization_config"].update(transform_config=ROTATED),
            "'R3' must run at inference, at 'k_cache'",
        ),
        (lambda c: c.update(quantization_config=dict(quant_method="fp8", fmt="e5m2")), "e5m2"),
        (
            lambda c: c.update(quantization_config=dict(quant_method="awq", bits=4, group_size=32, version="gemv")),
            "gemv",
        ),
        (lambda c: c.update(quantization_config=dict(quant_method="gptq", bits=3, group_size=32)), "bits"),
        (
            lambda c: c.update(quantization_config=dict(quant_method="gptq", bits=4, group_size=32, desc_act=True)),
            "desc_act",
        ),
        (lambda c: weights(c).update(actorder="group"), "permutes the groups"),
        (
            lambda c: weights(c).update(strategy="group", group_size=32),
            "has the shape [384, 1], but config.json implies [384, 3]",
        ),
        (lambda c: c["quantization_config"].update(sparsity_config=dict(format="sparse-24-bitmask")), "sparse-24"),
        (lambda c: weights(c).update(strategy="block"), "'block'"),
        (lambda c: weights(c).update(num_bits=4), "FP4"),
        (lambda c: weights(c).update(symmetric=False), "symmetric"),
        (lambda c: weights(c).update(type="int"), "is float8_e4m3fn"),
    ],
)
def test_a_config_that_cannot_run(tmp_path, qwen_fp8, edit, expected):
    assert expected in refusal(CheckpointError, qwen_fp8.edited(tmp_path / "model", config=edit).llm)


def test_bad_tensors_are_reported_together(tmp_path, qwen_fp8):
    def damage(tensors):
        del tensors[EXPERT], tensors[f"{Q_PROJ}_scale"]
        tensors["model.norm.weight"] = torch.ones(95)
        tensors["model.adapter.weight"] = torch.ones(1)
        tensors["model.layers.0.self_attn.k_proj.weight"] = torch.ones(128, 96)

    message = refusal(CheckpointError, qwen_fp8.edited(tmp_path / "model", tensors=damage).llm)
    assert f"{EXPERT} is missing" in message
    assert f"{Q_PROJ}_scale is missing" in message
    assert "model.norm.weight has the shape [95], but config.json implies [96]" in message
    assert "model.adapter.weight is not part of this model" in message
    assert "layers.0.self_attn.k_proj.weight_scale is not part of this model" in message  # its weight is a float


def test_a_missing_file_hides_no_other_problem_and_adds_none(tmp_path, qwen):
    model = qwen.edited(
        tmp_path / "model",
        tensors=lambda t: [t.pop(name) for name in list(t) if "layers.1" in name or "layers.0.mlp.experts" in name],
    )
    names = load_file(qwen.folder / "model.safetensors")
    weight_map = {name: "lost.safetensors" if "layers.1" in name else "model.safetensors" for name in names}
    (model.folder / "model.safetensors.index.json").write_text(json.dumps(dict(weight_map=weight_map)))
    message = refusal(CheckpointError, model.llm)
    assert "lost.safetensors is missing" in message and "layers.1" not in message
    assert all(f"experts.0.{name}_proj" in message for name in ("gate", "up", "down")) and message.endswith("18 more")


def test_an_unknown_architecture_is_not_blamed_on_remote_code(tmp_path, qwen):
    names = dict(architectures=["DeepseekV3ForCausalLM"], auto_map=dict(AutoModel="modeling_deepseek.DeepseekV3Model"))
    message = refusal(CheckpointError, qwen.edited(tmp_path / "model", lambda config: config.update(names)).llm)
    assert "'DeepseekV3ForCausalLM' is not supported" in message and "remote code" not in message


@pytest.mark.parametrize("with_base", [True, False])
def test_an_adapter_is_never_silently_skipped(tmp_path, qwen, with_base):
    folder = qwen.edited(tmp_path / "model").folder if with_base else tmp_path
    (folder / "adapter_config.json").write_text(json.dumps(dict(peft_type="LORA", r=4)))
    save_file(
        {f"base_model.model.{Q_PROJ[:-7]}.lora_A.weight": torch.ones(4, 96)}, folder / "adapter_model.safetensors"
    )
    message = refusal(CheckpointError, lambda: LLM(folder))
    assert "adapter_config.json" in message and "merge_and_unload" in message
    assert ("without the adapter's files" in message) == with_base


def test_pickles_are_named_and_never_opened(tmp_path, qwen):
    model = qwen.edited(tmp_path / "model")
    (model.folder / "model.safetensors").rename(model.folder / "pytorch_model.bin")
    assert "Pickled ones (pytorch_model.bin)" in refusal(CheckpointError, model.llm)


@pytest.mark.parametrize(("name", "value"), [(f"{EXPERT}_scale", torch.inf), (Q_PROJ, torch.nan)])
def test_nan_or_infinity_in_a_tensor(tmp_path, qwen_fp8, name, value):
    model = qwen_fp8.edited(tmp_path / "model", tensors=lambda tensors: tensors[name][3].fill_(value))
    assert f"{name} holds NaN" in refusal(CheckpointError, model.llm)


@pytest.mark.parametrize(
    ("file", "edit", "expected"),
    [
        ("config.json", None, "config.json"),
        ("config.json", lambda content: content[:-5], "not valid JSON"),
        ("model.safetensors", None, "no safetensors weights"),
        ("model.safetensors", lambda content: content[:-5], "model.safetensors is damaged or cut short"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        ("model.safetensors", lambda _: b"", "cut short, at 0 bytes"),
        ("tokenizer.json", None, "skip_tokenizer_init"),
        ("tokenizer.json", lambda content: content[:-5], "tokenizer"),
        ("generation_config.json", lambda _: b'{"top_p": 7}', "generation_config.json: top_p"),
        (
            "model.safetensors.index.json",
            lambda _: b'{"weight_map": {"a": "b.safetensors", "c": "model.safetensors"}}',
            "b.safetensors is missing",
        ),
        ("model.safetensors.index.json", lambda _: b'{"weight_map": {"a": "../b"}}', "same folder"),
    ],
)
def test_a_damaged_file(tmp_path, qwen, file, edit, expected):
    model = qwen.edited(tmp_path / "model")
    path = model.folder / file
    path.write_bytes(edit(path.read_bytes() if path.exists() else b"")) if edit else path.unlink()
    assert expected in refusal(CheckpointError, model.llm)


def test_a_wrong_path(tmp_path, qwen):
    assert "there is no folder" in refusal(CheckpointError, lambda: LLM(tmp_path / "absent"))
    assert f"did you mean '{qwen.folder}'" in refusal(CheckpointError, lambda: LLM(f"{qwen.folder}x"))
    assert "there is no folder" in refusal(CheckpointError, lambda: LLM("~no-such-user/a/b"))
    assert "too long" in refusal(CheckpointError, lambda: LLM(tmp_path / ("a" * 300)))
    assert "is a file" in refusal(CheckpointError, lambda: LLM(qwen.folder / "config.json"))


@pytest.mark.parametrize(("offline", "expected"), [("0", "404 Not Found"), ("1", "HF_HUB_OFFLINE")])
def test_a_hub_that_fails(tmp_path, offline, expected):
    class Empty(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Empty) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = dict(HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}", HF_HUB_OFFLINE=offline, HF_HOME=tmp_path)
        command = [COMMAND, "convert", "some/model", tmp_path / "out"]
        result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=False)
        hub.shutdown()
    assert result.returncode and "Traceback" not in result.stderr
    assert "there is no folder 'some/model'" in result.stderr and expected in result.stderr


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (dict(dtype="float16"), "dtype should be"),
        (dict(swap_space=4), "swap_space is not a supported option"),
        (dict(max_num_seqs=0), "max_num_seqs"),
        (dict(tensor_parallel_size=64), "JAX_NUM_CPU_DEVICES=64"),
        (dict(max_model_len=513), "only 512 positions"),
        (dict(kv_cache_memory_bytes=100_000), "fit with max_model_len=48, or with kv_cache_memory_bytes=None"),
        (dict(pipeline_parallel_size=3), "only 2 layers"),
        (dict(pipeline_partition=[1, 2]), "adds up to 3, but the model has 2 layers"),
        (dict(pipeline_partition=[1, 1], pipeline_parallel_size=1), "has 2 stage(s), but pipeline_parallel_size is 1"),
        (dict(pipeline_partition=[2, 0]), "pipeline_partition.1"),
        (dict(pipeline_parallel_size=2, tensor_parallel_size=8), "JAX_NUM_CPU_DEVICES=16"),
        (dict(num_processes=2, process_id=0), "coordinator_address"),
        (dict(coordinator_address="127.0.0.1:1"), "needs num_processes"),
        (dict(num_processes=2, process_id=2, coordinator_address="127.0.0.1:1"), "process_id is 2"),
        (dict(num_processes=2, process_id=1, coordinator_address="http://127.0.0.1"), "HOST:PORT"),
        (dict(num_processes=2, process_id=1, coordinator_address="127.0.0.1:65535"), "HOST:PORT"),
        (dict(kernels="pallas", block_size=48), "power of two from 16"),
        (dict(kernels="pallas", block_size=16, kv_cache_dtype="fp8"), "power of two from 32"),
        (dict(quantize_activations=True), "needs 8-bit weights"),
        (dict(revision="main"), "is a folder"),
    ],
)
def test_a_wrong_setting(qwen, settings, expected):
    assert expected in refusal(ConfigError, lambda: qwen.llm(**settings))


def test_nothing_is_quantized_twice(qwen_fp8):
    assert "quantized already" in refusal(ConfigError, lambda: qwen_fp8.llm(quantization="int8"))


@pytest.mark.parametrize(
    "params",
    [
        dict(n=0),
        dict(temperature=-1),
        dict(temperature=float("nan")),
        dict(temperature="hot"),
        dict(top_p=0),
        dict(top_k=-2),
        dict(top_k=1.5),
        dict(min_p=1.1),
        dict(max_tokens=0),
        dict(min_tokens=17),
        dict(stop=[""]),
        dict(presence_penalty=2.1),
        dict(repetition_penalty=0),
        dict(logit_bias={1: float("inf")}),
        dict(logprobs=21),
        dict(best_of=2),
    ],
    ids=str,
)
def test_an_impossible_parameter(params):
    ((name, value),) = params.items()
    assert name in refusal(RequestError, lambda: SamplingParams(**params))
    edited = SamplingParams()
    assert name in refusal(RequestError, lambda: setattr(edited, name, value))
    assert edited == SamplingParams()


def test_numpy_numbers_are_accepted(llm):
    (result,) = tiny.run(llm, [np.arange(3)], max_tokens=np.int64(2), top_p=np.float32(0.5), stop_token_ids=(7,))
    assert (result.prompt_token_ids, len(result.outputs[0].token_ids)) == ([0, 1, 2], 2)


@pytest.mark.parametrize(
    ("prompt", "params", "expected"),
    [
        ("", {}, "empty"),
        ({"prompt_token_ids": []}, {}, "empty"),
        ("x" * 128, {}, "128 tokens, and max_model_len (128)"),
        ({"prompt_token_ids": [1, 300]}, {}, "token id 300"),
        ({"prompt_token_ids": [-1]}, {}, "token id -1"),
        ({"prompt_token_ids": [1.0]}, {}, "integers"),
        ({"prompt": "a", "multi_modal_data": {"image": b""}}, {}, "only text"),
        (7, {}, "must be a string"),
        ("\ud800", {}, "Unicode"),
        ("a", dict(logit_bias={300: 1}), "logit_bias"),
        ("a", dict(stop_token_ids=[300]), "stop_token_ids"),
        ("a", dict(min_tokens=128, max_tokens=None), "min_tokens"),
    ],
)
def test_a_bad_request_leaves_the_engine_usable(qwen, llm, prompt, params, expected):
    both = [SamplingParams(), SamplingParams(**params)]
    message = refusal(RequestError, lambda: llm.generate(["good", prompt], both, use_tqdm=False))
    assert message.startswith("prompt 1: ")
    assert expected in message
    assert expected in refusal(RequestError, lambda: llm.stream(prompt, both[1]))
    assert tiny.run(llm, [[4, 5]], max_tokens=2)[0].outputs[0].token_ids == qwen.greedy([4, 5], 2)


@pytest.mark.parametrize(
    ("messages", "options", "expected"),
    [
        ([], {}, "one or more messages"),
        ("Hello", {}, "list"),
        ([{"content": "a"}], {}, "role"),
        ([{"role": "user"}], {}, "content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "image_url"),
        ([{"role": "user", "content": "a"}], dict(chat_template="{{ raise_exception('no users') }}"), "no users"),
        ([{"role": "user", "content": "a"}], dict(chat_template_kwargs=dict(chat_template="x")), "chat_template"),
    ],
)
def test_a_bad_conversation(llm, messages, options, expected):
    assert expected in refusal(RequestError, lambda: llm.chat(messages, **options))


def test_text_needs_the_tokenizer(qwen):
    llm = qwen.llm(skip_tokenizer_init=True)
    assert "skip_tokenizer_init" in refusal(RequestError, lambda: llm.generate("a"))
    assert "skip_tokenizer_init" in refusal(RequestError, lambda: tiny.run(llm, [[1]], stop="a"))

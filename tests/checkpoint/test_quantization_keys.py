"""Tests that each quantization key, in config.json or a file beside it, is honoured, refused or reported."""

import json
import subprocess

import pytest
import tiny
import torch
from formats import Awq, Compressed, Fp8, Gptq, InverseFp8
from full_size import AWQ, BLOCK_FP8, FP8, QWEN3_30B, write_config
from servers import COMMAND

from tpu_serve import CheckpointError, ConfigError
from tpu_serve.config import engine_config
from tpu_serve.planning.dry_run import dry_run


class EightBitAttention(Gptq):
    """Writes GPTQ with 8 bits in the attention modules."""

    def encode(self, name, matrix):
        return (Gptq(8, 32, sym=False) if "self_attn" in name else super()).encode(name, matrix)


EXACT = 1e-4
GPTQ = dict(quant_method="gptq", bits=4, group_size=128)
AUTO_ROUND = dict(quant_method="auto-round", bits=4, group_size=32, data_type="int", autoround_version="0.16.1")
STORED = {
    "awq": Awq(32),
    "gptq": Gptq(4, 32, sym=False),
    "gptq v2": Gptq(4, 32, sym=False, version="gptq_v2"),
    "gptq, 8 bits in attention": EightBitAttention(4, 32, sym=False),
    "fp8 by tensor": Fp8(),
    "inverse fp8": InverseFp8("block", [32, 16]),
    "fp8 by channel": Compressed("float", "channel"),
    "fp8 by block": Compressed("float", "block", block_structure=[32, 32]),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Returns a function that gives the tiny model in one of the `STORED` formats, writing each only once."""
    models = {}

    def model(name):
        if name not in models:
            models[name] = tiny.write(tmp_path_factory.mktemp("keys"), "llama", stored=STORED[name])
        return models[name]

    return model


def plan_report(folder, section, **side_files):
    """Returns the plan's report for a folder that has this quantization config and no weights."""
    for name, content in side_files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    write_config(folder, QWEN3_30B | dict(num_hidden_layers=2), section)
    return dry_run(str(folder), engine_config({}), "v6e-1", False)


def modelopt(algorithm, **more):
    return dict(producer=dict(name="modelopt"), quantization=dict(quant_algo=algorithm, **more))


@pytest.mark.parametrize(("method", "block"), [("tensor", None), ("row", None), ("block", [32, 16])])
def test_scales_that_divide(tmp_path, method, block):
    model = tiny.write(tmp_path, "llama", stored=InverseFp8(method, block))
    assert tiny.errors(model, model.llm(), [12]).max() < EXACT


def test_a_scale_that_divides_by_zero(tmp_path):
    name = "model.layers.0.mlp.up_proj.weight_scale_inv"
    model = tiny.write(tmp_path / "intact", "llama", stored=InverseFp8("row"))
    with pytest.raises(CheckpointError, match=f"{name} holds zero"):
        model.edited(tmp_path / "model", tensors=lambda tensors: tensors[name][3].zero_()).llm()


ASYMMETRIC = AUTO_ROUND | dict(sym=False)
RULES = {
    "model.layers.0.self_attn.q_proj": dict(bits=8),
    "self_attn": dict(bits=8, data_type="int"),
    "lm_head": dict(bits=16, data_type="float"),
    "mtp": dict(bits=2),
}
OLD_AWQ = dict(zero_point=True, q_group_size=32, w_bit=4, version="GEMM")
EQUIVALENT_CONFIGS = {
    "awq_marlin": ("awq", STORED["awq"].section | dict(quant_method="awq_marlin"), {}),
    "gptq_marlin": ("gptq", STORED["gptq"].section | dict(quant_method="gptq_marlin"), {}),
    "fbgemm_fp8": ("fp8 by channel", dict(quant_method="fbgemm_fp8", activation_scale_ub=1200.0), {}),
    "auto_round:auto_gptq": ("gptq", ASYMMETRIC | dict(packing_format="auto_round:auto_gptq"), {}),
    "auto_round": ("gptq v2", ASYMMETRIC | dict(packing_format="auto_round"), {}),
    "auto_round:auto_awq": ("awq", ASYMMETRIC | dict(packing_format="auto_round:auto_awq"), {}),
    "extra_config": (
        "gptq, 8 bits in attention",
        ASYMMETRIC | dict(packing_format="auto_round:auto_gptq", extra_config=RULES),
        {},
    ),
    "only quant_config.json": ("awq", None, {"quant_config.json": OLD_AWQ}),
    "only quantize_config.json": ("gptq", None, {"quantize_config.json": dict(bits=4, group_size=32, sym=False)}),
    "a key only in quantize_config.json": (
        "gptq v2",
        dict(quant_method="gptq", bits=4, group_size=32, sym=False),
        {"quantize_config.json": dict(bits=4, group_size=32, format="gptq_v2")},
    ),
    "a file without a label": (
        "inverse fp8",
        dict(quant_method="fp8", weight_block_size=[32, 16]),
        {"quantize_config.json": dict(bits=8, format="float8_e4m3fn", weight_scale_semantics="inverse")},
    ),
    "version": ("gptq v2", dict(quant_method="gptq", bits=4, group_size=32, sym=False, version="gptq_v2"), {}),
    "ModelOpt by tensor": ("fp8 by tensor", None, {"hf_quant_config.json": modelopt("FP8")}),
    "ModelOpt by channel": (
        "fp8 by channel",
        dict(quant_method="modelopt", quant_algo="FP8_PER_CHANNEL_PER_TOKEN"),
        {},
    ),
    "ModelOpt by block": ("fp8 by block", None, {"hf_quant_config.json": modelopt("FP8_PB_WO", group_size=32)}),
}


@pytest.mark.parametrize("label", EQUIVALENT_CONFIGS)
def test_other_names_for_a_supported_format(tmp_path, written, label):
    stored, section, side_files = EQUIVALENT_CONFIGS[label]
    model = written(stored).edited(tmp_path / "model", lambda config: config.update(quantization_config=section))
    for name, content in side_files.items():
        (model.folder / name).write_text(json.dumps(content))
    llm = model.llm()
    assert tiny.errors(model, llm, [12]).max() < EXACT
    assert not [note for note in llm.plan.notes if "unknown" in note or ".json" in note]


def with_rule(**rule):
    return GPTQ | dict(dynamic={".*o_proj": rule})


def in_group(**changes):
    group = FP8["config_groups"]["all"]
    return FP8 | dict(
        config_groups=dict(all=group | changes | dict(weights=group["weights"] | changes.get("weights", {})))
    )


@pytest.mark.parametrize(
    ("section", "message"),
    [
        (GPTQ | dict(rotation="hadamard"), "rotation is 'hadamard', which needs a transform"),
        (AWQ | dict(rotation="random"), "rotation is 'random'"),
        (GPTQ | dict(dynamic={"+:.*down_proj": dict(rotation="hadamard")}), "rotation is 'hadamard'"),
        (GPTQ | dict(adapter=dict(name="lora", rank=32)), "adapter"),
        (GPTQ | dict(activation=dict(mode="w4a_nvfp4")), "activation"),
        (GPTQ | dict(is_marlin_format=True), "is_marlin_format"),
        (GPTQ | dict(pack_dtype="int16"), "pack_dtype"),
        (GPTQ | dict(format="gptq_v2", checkpoint_format="gptq"), "format and checkpoint_format disagree"),
        (AWQ | dict(checkpoint_format="gemv_fast"), "gemv_fast"),
        (AWQ | dict(backend="llm-awq"), "llm-awq"),
        (AWQ | dict(dynamic={".*o_proj": dict(bits=8)}), "gives model.layers.0.self_attn.o_proj 8 bits"),
        (BLOCK_FP8 | dict(format="float8_e5m2"), "float8_e5m2"),
        (BLOCK_FP8 | dict(weight_scale_semantics="logarithm"), "weight_scale_semantics"),
        (BLOCK_FP8 | dict(weight_scale_method="block"), "no weight_scale_semantics"),
        (BLOCK_FP8 | dict(checkpoint_format="fp8", weight_scale_semantics=None), "no weight_scale_semantics"),
        (BLOCK_FP8 | dict(meta=dict(quantizer=["gptqmodel:6.0.0"])), "no weight_scale_semantics"),
        (BLOCK_FP8 | dict(expert_dtype="fp4"), "expert_dtype"),
        (BLOCK_FP8 | dict(spinquant_config=dict(r4=True)), "spinquant_config"),
        (AUTO_ROUND | dict(rotation_config=dict(hadamard_type="hadamard")), "rotation_config"),
        (AUTO_ROUND | dict(packing_format="auto_round:llm_compressor"), "auto_round:llm_compressor"),
        (AUTO_ROUND | dict(data_type="mx_fp"), "mx_fp"),
        (AUTO_ROUND | dict(act_bits=4), "act_bits"),
        (ASYMMETRIC, "packing_format is missing"),
        (FP8 | dict(moe_sparsity_config=dict(method="prune", num_experts=[64, 64])), "moe_sparsity_config"),
        (in_group(output_activations=dict(num_bits=8, dynamic=True)), "output_activations"),
        (in_group(weights=dict(dynamic=True)), "weights.dynamic"),
        (in_group(weights=dict(scale_dtype="torch.uint8")), "weights.scale_dtype"),
        (in_group(weights=dict(sub_block_structure=[1, 16])), "sub_block_structure"),
        (dict(quant_method="modelopt", quant_algo="W4A16_AWQ"), "W4A16_AWQ"),
        (dict(bits=4, group_size=64), "name no quant_method"),
    ],
)
def test_a_key_that_cannot_be_honoured(tmp_path, section, message):
    with pytest.raises(CheckpointError) as caught:
        plan_report(tmp_path, section)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("section", "side_files", "message"),
    [
        (None, dict(hf_quant_config=modelopt("NVFP4", group_size=16)), "hf_quant_config.json.*NVFP4"),
        (None, dict(quantize_config=dict(bits=3, group_size=128)), "quantize_config.json.*bits"),
        (None, dict(quantization_config=dict(quant_method="exl3")), "quantization_config.json.*exl3"),
        (GPTQ, dict(quantize_config=GPTQ | dict(rotation="hadamard")), "quantize_config.json.*hadamard"),
        (GPTQ | dict(rotation=None), dict(quantize_config=GPTQ | dict(rotation="hadamard")), "hadamard"),
        (GPTQ | dict(format="gptq"), dict(quantize_config=GPTQ | dict(checkpoint_format="gptq_v2")), "says 'gptq_v2'"),
        (AWQ, dict(quantize_config=dict(bits=4, rotation="hadamard")), "quantize_config.json.*hadamard"),
        (GPTQ, dict(quantize_config=AUTO_ROUND | dict(rotation="hadamard")), "quantize_config.json.*hadamard"),
        (FP8, dict(quantize_config=GPTQ | dict(dynamic={".*": dict(rotation="hadamard")})), "hadamard"),
        (BLOCK_FP8, dict(quantize_config=BLOCK_FP8 | dict(weight_block_size=[64, 64])), r"size is \[128.*says \[64"),
        (
            with_rule(bits=4),
            dict(quantize_config=with_rule(bits=8)),
            "o_proj.bits is 4, but quantize_config.json says 8",
        ),
        (with_rule(bits=4), dict(quantize_config=with_rule(bits=4, rotation="hadamard")), "hadamard"),
    ],
)
def test_a_side_file_that_cannot_be_honoured(tmp_path, section, side_files, message):
    with pytest.raises(CheckpointError, match=message):
        plan_report(tmp_path, section, **side_files)


@pytest.mark.parametrize(
    ("section", "extra_keys"),
    [
        (GPTQ, dict(version="gemm", checkpoint_format="gptq")),
        (GPTQ, dict(version="0.7.1", data_type="INT4", act_bits=8)),
        (AWQ, dict(modules_to_not_convert="lm_head", dynamic={"-:.*mtp": False}, extra_config=[])),
        (BLOCK_FP8, dict(format="float-quantized", scale_fmt="fp32", activation_scheme="per_token", dynamic=False)),
        (BLOCK_FP8, dict(format="FP8_E4M3", expert_dtype="float8_e4m3fn")),
        (FP8, dict(kv_cache_scheme={})),
        (FP8, in_group(weights=dict(actorder="none")) | dict(kv_cache_scheme="fp8")),
    ],
)
def test_a_spelling_that_changes_nothing(tmp_path, section, extra_keys):
    assert plan_report(tmp_path, section | extra_keys).kernels == plan_report(tmp_path, section).kernels


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("content", [GPTQ | dict(desc_act=True), dict(bits=4, group_size=128), dict(unrelated=1)])
def test_a_side_file_beside_unquantized_weights_is_skipped_with_a_note(tmp_path, qwen, content, quantization):
    folder, config = qwen.edited(tmp_path / "model").folder, engine_config(dict(quantization=quantization))
    (folder / "quantize_config.json").write_text(json.dumps(content))
    report, clean = (dry_run(str(each), config, "v6e-1", False) for each in (folder, qwen.folder))
    assert report.kernels == clean.kernels
    assert "Skipped quantize_config.json: the weights are not quantized." in report.notes


def test_a_side_file_for_the_cache_alone_applies_to_unquantized_weights(tmp_path, qwen):
    scales = {"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())}
    folder = qwen.edited(tmp_path / "model", tensors=lambda tensors: tensors.update(scales)).folder
    (folder / "hf_quant_config.json").write_text(json.dumps(modelopt(None, kv_cache_quant_algo="INT8")))
    with pytest.raises(ConfigError, match="are for INT8"):
        dry_run(str(folder), engine_config(dict(kv_cache_dtype="fp8")), "v6e-1", False)


def test_lists_of_unquantized_modules_are_joined(tmp_path):
    first, second = (GPTQ | dict(modules_to_not_convert=[name]) for name in ("self_attn", "experts"))
    rows = plan_report(tmp_path, first, quantize_config=second).kernels
    assert rows and not [row for row in rows if "int4" in row.arithmetic]


@pytest.mark.parametrize("content", [GPTQ, dict(bits=4, group_size=128)])
def test_a_side_file_of_another_method_is_skipped_with_a_note(tmp_path, content):
    report = plan_report(tmp_path, FP8, quantize_config=content)
    assert "Skipped quantize_config.json: config.json says that the method is compressed-tensors." in report.notes


@pytest.mark.parametrize(
    ("section", "unquantized"),
    [
        (modelopt("FP8", exclude_modules=["*.self_attn.*"]), "attention projections"),
        (GPTQ | dict(modules_in_block_to_quantize=[["self_attn.q_proj", "k_proj", "v_proj"], ["o_proj"]]), "experts"),
        (GPTQ | dict(modules_in_block_to_quantize=["self_attn.q_proj", "k_proj", "v_proj", "o_proj"]), "experts"),
        (AUTO_ROUND | dict(extra_config={"self_attn": dict(bits=16)}), "attention projections"),
    ],
)
def test_a_plan_without_weights_knows_which_modules_are_unquantized(tmp_path, section, unquantized):
    report = plan_report(tmp_path, None, **{"hf_quant_config" if "producer" in section else "quantize_config": section})
    found = {row.layer for row in report.kernels if row.arithmetic.startswith("bfloat16 weights")}
    assert found == {unquantized, "router", "head"}


def test_unknown_keys_are_named_in_one_line(tmp_path, qwen_fp8, caplog):
    def add(config):
        config["quantization_config"]["twist"] = "left"
        config["quantization_config"]["config_groups"]["group_0"]["weights"]["offset"] = 3

    model = qwen_fp8.edited(tmp_path / "model", add)
    model.llm()
    (line,) = [line for line in caplog.messages if "unknown" in line]
    assert line.endswith("'config_groups.weights.offset', 'twist'.")
    done = subprocess.run([COMMAND, "convert", model.folder, tmp_path / "out"], capture_output=True, text=True)
    assert done.returncode == 0 and line in done.stderr


def test_unknown_keys_of_rules_and_side_files_are_named_too(tmp_path):
    report = plan_report(tmp_path, GPTQ | dict(dynamic={".*": dict(twist=1)}), quantize_config=GPTQ | dict(offset=3))
    assert [note[-18:] for note in report.notes if "unknown" in note] == ["'offset', 'twist'."]


def test_what_transformers_writes_has_no_unknown_key(tmp_path):
    from transformers import AwqConfig, FineGrainedFP8Config, GPTQConfig

    for config in (AwqConfig(), FineGrainedFP8Config(), GPTQConfig(4, dataset="c4")):
        assert not [note for note in plan_report(tmp_path, config.to_dict()).notes if "unknown" in note]


def test_an_fp8_cache_takes_no_scales_that_were_made_for_another_type(tmp_path):
    write_config(tmp_path, QWEN3_30B, FP8 | dict(kv_cache_scheme=dict(num_bits=4, type="float")))
    with pytest.raises(ConfigError, match="are for FP4"):
        dry_run(str(tmp_path), engine_config(dict(kv_cache_dtype="fp8")), "v6e-4", False)

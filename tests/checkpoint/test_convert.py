"""Tests that `convert` keeps the source's results on any mesh, and never half writes or overwrites a folder."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
import tiny
from formats import Awq
from safetensors.torch import load_file
from servers import BADLY_TIMED, COMMAND, PATIENCE, wait_for

from tpu_serve import LLM, CheckpointError, ConfigError
from tpu_serve.checkpoint import conversion
from tpu_serve.config import EngineConfig
from tpu_serve.planning.dry_run import dry_run

VERSION_1 = Path(__file__).parents[1] / "converted_v1"


def convert(model, out, overwrite=False, **settings):
    conversion.convert(str(model.folder), out, EngineConfig(use_tqdm_on_load=False, **settings), overwrite)
    return tiny.Tiny(out, model.reference)


def logprobs(llm):
    return tiny.logprobs_of(tiny.run(llm, [tiny.random_prompt(12)], max_tokens=1, logprobs=0, prompt_logprobs=0)[0])


@pytest.fixture(scope="module")
def converted(qwen_fp8, tmp_path_factory):
    out = tmp_path_factory.mktemp("converted") / "new folder" / "model"
    subprocess.run([COMMAND, "convert", qwen_fp8.folder, out], check=True)
    return tiny.Tiny(out, qwen_fp8.reference)


@pytest.mark.parametrize("settings", [{}, dict(tensor_parallel_size=4, kernels="pallas")], ids=str)
def test_results_are_identical_to_the_sources(qwen_fp8, converted, settings):
    llm = converted.llm(**settings)
    np.testing.assert_array_equal(logprobs(llm), logprobs(qwen_fp8.llm(**settings)))
    assert llm.render_chat([dict(role="user", content="a")])["prompt"] == "[user]a<|end|>[assistant]"


def test_orbax_itself_restores_it(qwen_fp8, converted):
    restored = ocp.StandardCheckpointer().restore(converted.folder / "weights" / "00000")
    source = load_file(qwen_fp8.folder / "model.safetensors")
    assert source and restored.keys() == source.keys()
    for name, tensor in source.items():
        np.testing.assert_array_equal(np.asarray(restored[name], np.float32).ravel(), tensor.float().ravel())


def test_a_packed_format_in_many_parts_and_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "PART_BYTES", 100_000)
    monkeypatch.setattr(conversion, "CHUNK_BYTES", 1000)
    model = convert(tiny.write(tmp_path / "awq", stored=Awq(32)), tmp_path / "out")
    assert len(list((model.folder / "weights").iterdir())) > 2
    assert tiny.errors(model, model.llm(tensor_parallel_size=2, enable_expert_parallel=False), [12]).max() < 1e-4


@pytest.mark.parametrize(("family", "quantization"), [("granitemoe", "int8"), ("qwen3_vl_moe", "fp8")])
def test_quantizing_equals_quantizing_while_loading(tmp_path, family, quantization):
    def transpose(tensors):
        experts = {name: tensor.mT.contiguous() for name, tensor in tensors.items() if "experts" in name}
        assert experts or family == "granitemoe"  # Granite names its fused tensors differently, and keeps them as is
        tensors |= experts

    model = tiny.write(tmp_path / "original", family, fused=family != "granitemoe").edited(
        tmp_path / "plain", tensors=transpose
    )
    out = convert(model, tmp_path / "out", quantization=quantization)
    np.testing.assert_array_equal(logprobs(out.llm()), logprobs(model.llm(quantization=quantization)))
    with pytest.raises(ConfigError, match="quantized already"):
        convert(out, tmp_path / "again", quantization=quantization)


def test_a_path_through_a_parent_folder(tmp_path, qwen, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    model = convert(qwen, Path("../out"))
    assert tiny.errors(model, model.llm(), [5]).max() < 1e-4


@pytest.mark.parametrize("claims_activations", [False, True])
def test_quantizing_is_for_the_weights_only(tmp_path, qwen, claims_activations):
    """Some version 1 folders declare input_activations, although nothing was calibrated for them."""

    def claim(config):
        group = config["quantization_config"]["config_groups"]["group_0"]
        group["input_activations"] = dict(num_bits=8, type="int", symmetric=True, strategy="token", dynamic=True)

    model = convert(qwen, tmp_path / "out", quantization="int8")
    model = model.edited(tmp_path / "edited", claim) if claims_activations else model
    rows = dry_run(str(model.folder), EngineConfig(), "v6e-1", False).kernels
    assert {row.arithmetic for row in rows if row.layer == "experts"} == {"int8 weights by bfloat16 activations"}


@pytest.mark.parametrize(
    ("stored", "quantization", "name", "content"),
    [
        (None, None, "adapter_config.json", dict(peft_type="LORA")),
        (None, None, "quantize_config.json", dict(bits=4, group_size=128, desc_act=True)),
        (None, "int8", "quantize_config.json", dict(bits=4, group_size=128, rotation="hadamard")),
        (Awq(32), None, "quant_config.json", dict(w_bit=4, q_group_size=128)),
    ],
)
def test_a_stale_side_file_in_a_converted_folder_is_skipped(tmp_path, stored, quantization, name, content):
    """Some version 1 folders have a copy of every JSON file of the source, whatever it says."""
    source = tiny.write(tmp_path / "source", "llama", stored=stored)
    folder = convert(source, tmp_path / "out", quantization=quantization).folder
    clean = dry_run(str(folder), EngineConfig(), "v6e-1", False)
    (folder / name).write_text(json.dumps(content))
    report = dry_run(str(folder), EngineConfig(), "v6e-1", False)
    assert report.kernels == clean.kernels and [note for note in report.notes if name in note]


def test_version_1_still_opens():
    """expected.json has the log-probabilities that transformers gave for the source checkpoint."""
    expected = json.loads((VERSION_1 / "expected.json").read_text())
    llm = tiny.Tiny(VERSION_1, None).llm()
    assert llm.get_tokenizer().encode(expected["prompt"]) == expected["tokens"]
    got = tiny.logprobs_of(tiny.run(llm, [expected["tokens"]], max_tokens=1, logprobs=0, prompt_logprobs=0)[0])
    np.testing.assert_allclose(got[:-1], expected["logprobs"], atol=1e-4)


def largest_file(folder):
    return max(
        (file for file in (folder / "weights").rglob("*") if file.is_file()), key=lambda file: file.stat().st_size
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda out: (out / "tpu_serve.json").write_text('{"format_version": 2}'), "format version 2.*upgrade"),
        (lambda out: largest_file(out).unlink(), "is missing"),
        (lambda out: largest_file(out).write_bytes(b"a"), "has 1 bytes"),
        (lambda out: largest_file(out).write_bytes(bytes(largest_file(out).stat().st_size)), "is damaged"),
    ],
)
def test_a_newer_or_damaged_folder_is_refused(tmp_path, converted, damage, message):
    damage(shutil.copytree(converted.folder, tmp_path / "out"))
    with pytest.raises(CheckpointError, match=message):
        LLM(tmp_path / "out")


def test_nothing_is_overwritten_without_permission(tmp_path, qwen, converted):
    out = shutil.copytree(converted.folder, tmp_path / "out")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "tpu_serve.json").write_text("{}")
    refused = [(qwen, out, False, "--overwrite"), (qwen, tmp_path / "mine", True, "never replaced")]
    for model, target, overwrite, message in [*refused, (tiny.Tiny(out, None), out, True, "the model itself")]:
        with pytest.raises(ConfigError, match=message):
            convert(model, target, overwrite)
    (out / "README.md").touch()
    with pytest.raises(ConfigError, match="also holds README"):
        convert(qwen, out, overwrite=True)
    (out / "README.md").unlink()
    with pytest.raises(CheckpointError, match="NaN"):
        convert(qwen.edited(tmp_path / "mine" / "nan", tensors=lambda t: t["lm_head.weight"].fill_(np.nan)), out, True)
    assert "quantization_config" in (out / "config.json").read_text()
    convert(qwen, out, overwrite=True)
    assert "quantization_config" not in (out / "config.json").read_text()
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["mine", "out"]


@pytest.fixture(scope="module")
def many_tensors(tmp_path_factory):
    """A model that takes seconds to convert, so that a signal arrives in the middle."""
    return tiny.write(tmp_path_factory.mktemp("many"), num_experts=300)


@pytest.mark.slow
def test_ctrl_c_in_a_finalizer_still_ends_a_conversion(tmp_path, many_tensors):
    command = [*BADLY_TIMED, "SIGINT", "shutil.copyfile", ".json", "convert", many_tensors.folder, tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert (done.returncode, list(tmp_path.iterdir()), "Traceback" in done.stderr) == (130, [], False)


@pytest.mark.slow
@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL, "disk full"])
def test_an_interrupted_conversion_leaves_nothing_that_loads(tmp_path, many_tensors, end):
    script = 'ulimit -f 200 && PYTHONDONTWRITEBYTECODE=1 exec "$@"'  # or Python would cache truncated bytecode
    limited = ["sh", "-c", script, "sh"] if end == "disk full" else []
    command = [*limited, COMMAND, "convert", many_tensors.folder, tmp_path / "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        if end != "disk full":
            wait_for(lambda: list(tmp_path.glob(".out*/new/weights")))
            process.send_signal(end)
        _, log = process.communicate(timeout=PATIENCE)
    assert not (tmp_path / "out").exists() and not list(tmp_path.rglob("tpu_serve.json"))
    if end != signal.SIGKILL:
        assert (list(tmp_path.iterdir()), "Traceback" in log) == ([], False)
        assert process.returncode == 130 if end == signal.SIGTERM else f"{tmp_path / 'out'}: File too large\n" in log

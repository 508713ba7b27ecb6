"""Tests that any config and any headers lead to a plan or a refusal, and never to a crash or a hang."""

import copy
import json
import math
import subprocess
from contextlib import suppress

import pytest
import tiny
from formats import Awq, Compressed, Fp8, Gptq, Mixed
from fuzzing import fuzz, no_hang
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from servers import COMMAND, PATIENCE

from tpu_serve import CheckpointError, TpuServeError
from tpu_serve.config import engine_config
from tpu_serve.planning.dry_run import dry_run

FORMATS = {
    "qwen3_moe": Mixed({".*attn.*": Compressed("float", "channel")}, Compressed("int", "tensor")),
    "qwen3_vl_moe": Fp8([16, 16]),
    "glm4_moe": Compressed("int", "group", group_size=32, num_bits=4, symmetric=False, packed=True),
    "granitemoe": None,
    "mixtral": Gptq(4, 32, sym=False),
    "llama": Awq(32),
}
NUMBERS = [0, 1, -1, 2, 3, 7, 31, 128, 2**16 + 1, 2**31, 2**63, 10**30, 0.5, -0.0, 1e-320, 1e308, math.nan, math.inf]
WORDS = ["", "x", "re:(", "re:(.*)*x", "re:a{99999999999}", "{0}", "8x", "0x0", "\x00", "group", "block", "yarn", "fp8"]
LEAVES = st.sampled_from([None, True, False, *NUMBERS, *WORDS])
VALUES = (
    LEAVES | st.lists(LEAVES, max_size=3) | st.dictionaries(st.sampled_from(WORDS), LEAVES | st.just({}), max_size=2)
)
YARN = dict(
    rope_type="yarn", factor=2.0, original_max_position_embeddings=256, beta_fast=32, mscale=1, mscale_all_dim=1
)
DROP = object()


@pytest.fixture(scope="module", params=FORMATS)
def model(request, tmp_path_factory):
    folder = tiny.write(tmp_path_factory.mktemp("fuzz"), request.param, stored=FORMATS[request.param]).folder
    files = {
        file.name: json.loads(file.read_text()) for file in folder.glob("*config.json") if "token" not in file.name
    }
    config = files["config.json"]
    config.get("text_config", config)["rope_parameters"] |= YARN
    config.get("quantization_config", {}).setdefault("dynamic", {"-:none": {}, "+:other": dict(bits=8)})
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    return folder, files, tensors


def json_paths(node, path=()):
    """Returns the path of keys to every value in a JSON document."""
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    return [found for key, child in children for found in [(*path, key), *json_paths(child, (*path, key))]]


def write(folder, files, tensors=None):
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    if tensors is not None:
        save_file(tensors, folder / "model.safetensors")


def report(folder, target="v6e-4", **settings):
    with no_hang():
        return dry_run(str(folder), engine_config(dict(tensor_parallel_size=4) | settings), target, False)


@fuzz(120)
@given(st.data(), st.sampled_from(["auto", "dummy"]), st.sampled_from(["v6e-4", "h100:4"]))
def test_any_config(model, data, load_format, target):
    folder, files, _ = model
    files = copy.deepcopy(files)
    for _ in range(data.draw(st.integers(1, 2))):
        *path, last = data.draw(st.sampled_from([found for found in json_paths(files) if len(found) > 1]))
        parent, value = files, data.draw(VALUES | st.just(DROP))
        for key in path:
            parent = parent[key]
        parent.pop(last) if value is DROP else parent.__setitem__(last, value)
    write(folder, files)
    with suppress(TpuServeError):
        found = report(folder, target, load_format=load_format)
        assert found.fits or found.problem
        json.dumps(found.to_dict(), allow_nan=False)


@fuzz(40)
@given(st.data())
def test_a_missing_renamed_or_reshaped_tensor_is_refused_by_name(model, data):
    folder, files, tensors = model
    optional = ("input_scale", "g_idx", "_shape", "bias")
    name = data.draw(st.sampled_from(sorted(name for name in tensors if not name.endswith(optional))))
    cut = data.draw(st.integers(0, len(name)))
    other = name[:cut] + data.draw(st.sampled_from(["{", "{0}", ".", "..", "(", "\\", "\n", "-1", "é"])) + name[cut:]
    changes = [{}, {other: tensors[name]}, {name: tensors[name].reshape(-1).repeat(7)}, {name: tensors[name].double()}]
    write(folder, files, {key: tensors[key] for key in tensors if key != name} | data.draw(st.sampled_from(changes)))
    try:
        with pytest.raises(CheckpointError) as caught:
            report(folder)
    finally:
        write(folder, files, tensors)
    assert name.split(".")[-2] in str(caught.value) or name.split(".")[-1] in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *((dict(rope_parameters=YARN | {name: 1e308, "rope_theta": 1e4}), name) for name in ("factor", "beta_fast")),
        *(
            (dict(quantization_config=dict(quant_method="gptq", bits=4, group_size=32, dynamic={bad: {}})), "pattern")
            for bad in ("(.|.|.)*[xy][xy]", "((a{999}){999}){999}", "(" * 5000)
        ),
    ],
)
def test_values_that_would_overflow_or_hang_are_named(qwen, tmp_path, change, message):
    with pytest.raises(CheckpointError, match=message):
        report(qwen.edited(tmp_path / "model", lambda config: config.update(change)).folder, load_format="dummy")


@pytest.mark.parametrize("field", ["num_hidden_layers", "num_experts", "head_dim"])
def test_an_absurd_size_is_refused_within_a_cap_on_memory(qwen, tmp_path, field):
    def enlarge(config):
        config.pop("num_local_experts")
        config.update(dict(num_experts=10) | {field: 10**10})

    folder = qwen.edited(tmp_path / "model", enlarge).folder
    command = ["sh", "-c", 'ulimit -d 2000000 && exec "$@"', "sh", COMMAND, "plan", folder, "--target=v6e-4"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr.count("\n"), field in done.stderr) == (2, 1, True), done.stderr

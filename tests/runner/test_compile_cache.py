"""Programs are kept between starts, without being asked for."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import platformdirs
import pytest

import tpu_serve
from tpu_serve.runner import compile_cache

PROGRAM = """
import sys, jax
from tpu_serve import LLM, SamplingParams

jax.jit(lambda x: x + 1)(1)  # as in a notebook
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.rpartition("/")[2]))
llm = LLM(sys.argv[1], max_num_batched_tokens=1, max_model_len=16, skip_tokenizer_init=True)
(result,) = llm.generate({"prompt_token_ids": [1]}, SamplingParams(temperature=0, presence_penalty=1, max_tokens=4))
print(events.count("compile_requests_use_cache"), events.count("cache_hits"), *result.outputs[0].token_ids)
"""
LITTLE_ROOM = """
import resource, sys
sys.dont_write_bytecode = True  # Python would keep bytecode that was cut short
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
"""


def start(model, cache, built_kernels=True, first=""):
    """How many programs it wanted and found, its tokens, and its log."""
    (cache / "tpu-serve").mkdir(exist_ok=True)
    for library in platformdirs.user_cache_path("tpu-serve").glob("*.so") if built_kernels else ():
        shutil.copy(library, cache / "tpu-serve")
    variables = {name: value for name, value in os.environ.items() if "_CACHE_" not in name}
    command = [sys.executable, "-c", first + PROGRAM, model.folder]
    done = subprocess.run(command, env=variables | dict(XDG_CACHE_HOME=cache), text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    wanted, found, *tokens = map(int, done.stdout.split())
    return wanted, found, tokens, done.stderr


def test_a_second_start_compiles_nothing(qwen, tmp_path):
    wanted, found, tokens, _ = start(qwen, tmp_path)
    assert wanted >= 3 and found == 0
    assert start(qwen, tmp_path)[:3] == (wanted, wanted, tokens)


@pytest.mark.slow
def test_a_write_that_was_cut_short_is_made_good(qwen, llm, tmp_path):  # `llm` has built the CPU kernels
    wanted, _, tokens, log = start(qwen, tmp_path, first=LITTLE_ROOM)
    assert "Error writing persistent compilation cache" in log
    assert "persistent compilation cache" not in start(qwen, tmp_path)[3]
    assert start(qwen, tmp_path)[:3] == (wanted, wanted, tokens)


@pytest.mark.slow
def test_what_is_damaged_is_compiled_anew(qwen, tmp_path):
    wanted, _, tokens, _ = start(qwen, tmp_path)
    for index, file in enumerate(sorted(file for file in tmp_path.rglob("*") if file.is_file())):
        content = file.read_bytes()
        half = content[: len(content) // 2]
        file.write_bytes(half if index % 4 or file.suffix == ".so" else half + b"\xff" + content[len(half) + 1 :])
    *counts, log = start(qwen, tmp_path, built_kernels=False)
    assert counts[::2] == [wanted, tokens]
    assert "Compiling the CPU kernels" in log and "was damaged, so it is compiled anew" in log
    assert start(qwen, tmp_path, built_kernels=False)[:3] == (wanted, wanted, tokens)


SMALL_PROGRAMS = """
import jax, logging, numpy
from tpu_serve.runner.compile_cache import enable_compile_cache

logging.basicConfig()
enable_compile_cache()
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.rpartition("/")[2]))
results = [int(jax.jit(lambda x: x * factor)(numpy.int32(7))) for factor in range(2, 7)]
print(events.count("cache_hits"), *results)
"""


@pytest.mark.parametrize("variable", ["XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR"])
def test_an_unreadable_entry_is_replaced_by_the_start_that_meets_it(tmp_path, variable):
    """The second folder is unbounded, as the chart's is, so JAX keeps no dates in it."""

    def hits_and_log():
        variables = {name: value for name, value in os.environ.items() if "_CACHE_" not in name} | {variable: tmp_path}
        done = subprocess.run([sys.executable, "-c", SMALL_PROGRAMS], env=variables, text=True, capture_output=True)
        assert done.stdout.split()[1:] == ["14", "21", "28", "35", "42"], done.stderr
        return int(done.stdout.split()[0]), done.stderr

    assert [hits_and_log(), hits_and_log()] == [(0, ""), (5, "")]
    damages = [lambda _: b"", lambda data: data[:-9], lambda data: data[:99] + bytes(50) + data[149:]]
    damages.append(lambda _: b"no program")
    for entry, damage in zip(sorted(tmp_path.rglob("*-cache"))[1:], damages, strict=True):
        entry.write_bytes(damage(entry.read_bytes()))
    (own := entry.with_name("notes-cache")).write_text("This is not JAX's.")
    own.with_name("notes-atime").write_bytes(bytes(8))
    hits, log = hits_and_log()
    assert (hits, log.count("compiled anew")) == (1, 4)
    assert hits_and_log() == (5, "") and own.exists()


LOWER_A_STEP = """
import hashlib, pathlib, sys, tpu_serve
sys.path.append(sys.argv[1])
from full_size import FP8, QWEN3_30B, absent, plan_for
from tpu_serve.runner.compile_cache import enable_compile_cache
from tpu_serve.runner.step import trace_step

here = pathlib.Path(__file__).parent
assert pathlib.Path(tpu_serve.__file__).parents[1] == here
plan = plan_for(here, QWEN3_30B, FP8, absent("v7x:1x1x1"), dict(tensor_parallel_size=2))
enable_compile_cache()
text = trace_step(plan, plan.stages[0], plan.limits.buckets[0]).lower(lowering_platforms=("tpu",)).as_text()
print(text.count("tpu_custom_call"), hashlib.sha256(text.encode()).hexdigest())
"""


def test_a_tpu_program_does_not_depend_on_where_the_package_is_installed(tmp_path):
    def lowered_in(place):
        shutil.copytree(Path(tpu_serve.__file__).parent, place / "tpu_serve")
        (place / "main.py").write_text(LOWER_A_STEP)
        return subprocess.check_output(
            [sys.executable, place / "main.py", Path(__file__).parents[1]], text=True
        ).split()

    kernels, digest = lowered_in(tmp_path / "checkout")
    assert int(kernels) > 0 and lowered_in(tmp_path / "tpu_serve" / "site-packages") == [kernels, digest]


@pytest.fixture
def unset():
    before = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", None)
    yield
    jax.config.update("jax_compilation_cache_dir", before)


def test_a_folder_that_cannot_be_made_gets_one_line(unset, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    compile_cache.enable_compile_cache()
    assert jax.config.values["jax_compilation_cache_dir"] is None and "each start compiles" in caplog.text

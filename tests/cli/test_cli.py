"""Tests of the installed `tpu-serve` command, and others that need a process of their own."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from servers import BADLY_TIMED, COMMAND, PATIENCE

from tpu_serve import SamplingParams

FLAGS = ["--dtype", "float32", "--max_num_batched_tokens=16", "--temperature", "0", "--max-tokens", "9", "--ignore-eos"]
GREEDY = SamplingParams(temperature=0, max_tokens=9, ignore_eos=True)


def execute(*argv, stdin="", **environment):
    """Runs a command, and returns its exit status, stdout and stderr."""
    done = subprocess.run(argv, input=stdin.encode(), capture_output=True, env=os.environ | environment, check=False)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def text_of(results):
    return results[0].outputs[0].text


def test_generate_on_more_devices_than_heads_or_experts(qwen, llm):
    devices = dict(JAX_NUM_CPU_DEVICES="36", PJRT_NPROC="72", VLLM_PP_LAYER_PARTITION="1,1")
    status, out, err = execute(
        COMMAND, "generate", qwen.folder, "--prompt", "a_b --c", "-tp", "18", "-pp", "2", *FLAGS, **devices
    )
    assert (status, out) == (0, text_of(llm.generate("a_b --c", GREEDY)) + "\n")
    assert "on 36 cpu device(s), in stages of 1, 1 layers" in err


def test_chat_remembers_its_turns(qwen, llm):
    messages, expected = [{"role": "system", "content": "Be brief"}], ""
    for line in ("Hi", "Why?"):
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": text_of(llm.chat(messages, GREEDY))})
        expected += messages[-1]["content"] + "\n"
    status, out, _ = execute(COMMAND, "chat", qwen.folder, "--system-prompt", "Be brief", *FLAGS, stdin="Hi\r\n\nWhy?")
    assert (status, out) == (0, expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--top-p", "2"], "top_p"), (["--swap-space", "4"], "--swap-space"), (["--max-model-len", "9999"], "512")],
)
def test_a_mistake_is_one_line_and_status_2(qwen, flags, message):
    status, out, err = execute(COMMAND, "generate", qwen.folder, "--prompt", "a", *flags)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize("during", ["imports", "loading", "generating"])
def test_ctrl_c_ends_it_quietly(long_qwen, during):
    argv = [COMMAND, "generate", long_qwen.folder, *["--prompt=a"] * 20, *FLAGS, "--max-tokens=8000"]
    environment = os.environ | dict(PYTHONPROFILEIMPORTTIME="1" if during == "imports" else "")
    options = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment)
    # If pytest runs as a background job, its children inherit an ignored SIGINT. `env` restores the default.
    with subprocess.Popen(["env", "--default-signal=INT", *argv], **options) as process:
        if during == "generating":
            process.stdout.read(1)
        else:
            next(line for line in process.stderr if (b"jax._src" if during == "imports" else b"device(s)") in line)
        process.send_signal(signal.SIGINT)
        _, log = process.communicate(timeout=PATIENCE)
    assert (process.returncode, b"Traceback" in log) == (130, False), log[-2000:]


@pytest.mark.parametrize(
    ("name", "module", "command", "status"),
    [
        ("SIGINT", "jax", ["generate", "--prompt=a"], 130),
        ("SIGINT", "jax", ["plan"], 130),
        ("SIGTERM", "jax", ["convert", "out"], 130),
        ("SIGTERM", "grpc", ["serve", "--port=0", "--grpc-port=0"], 0),
    ],
)
def test_a_signal_inside_a_finalizer_still_ends_the_command(qwen, tmp_path, name, module, command, status):
    argv = [*BADLY_TIMED, name, "import", module, command[0], qwen.folder, *command[1:]]
    done = subprocess.run(argv, capture_output=True, cwd=tmp_path, timeout=PATIENCE, check=False)
    assert (done.returncode, done.stdout, done.stderr, list(tmp_path.iterdir())) == (status, b"", b"", [])


def test_a_job_in_the_background_ignores_ctrl_c(qwen):
    argv = ["env", "--ignore-signal=INT", "PYTHONPROFILEIMPORTTIME=1", COMMAND, "plan", qwen.folder, "--json"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if b"jax._src" in line)
        process.send_signal(signal.SIGINT)
        out, _ = process.communicate(timeout=PATIENCE)
    assert (process.returncode, json.loads(out)["fits"]) == (0, True)


@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-compiler", "No C++ compiler"), ("false", "could not build")]
)
def test_without_a_compiler_xla_runs_and_one_line_says_so(qwen, llm, compiler, message):
    status, out, err = execute(COMMAND, "generate", qwen.folder, "--prompt", "a", *FLAGS, CXX=compiler)
    assert (status, out) == (0, text_of(llm.generate("a", GREEDY)) + "\n")
    assert [message in line for line in err.splitlines() if "slower XLA kernels" in line] == [True]


@pytest.mark.slow
def test_the_portable_cpu_kernels_pass_the_shared_suites(tmp_path):
    """The kernels are built without AVX2, and with a cache folder that cannot be written."""
    (tmp_path / "file").touch()
    suites = [
        Path(__file__).parents[1] / name
        for name in ("ops/test_matmul.py", "ops/test_attention.py", "backends/test_native.py")
    ]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "native", *suites]
    status, out, _ = execute(*command, CXX="c++ -U__AVX2__", XDG_CACHE_HOME=str(tmp_path / "file"))
    assert status == 0, out


def test_torch_is_never_imported_and_help_needs_no_jax(qwen_fp8):
    program = """
import sys, tpu_serve.cli.main
assert "generate" in tpu_serve.cli.main.build_parser().format_help() and "jax" not in sys.modules
tpu_serve.LLM(sys.argv[1], max_num_batched_tokens=1).chat([{"role": "user", "content": "a"}])
assert "torch" not in sys.modules
"""
    status, _, err = execute(sys.executable, "-c", program, qwen_fp8.folder)
    assert status == 0, err

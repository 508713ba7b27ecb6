"""Tests the command lines of `serve` and `bench`, including flags pasted from vLLM."""

import json
import logging
import shlex
import socket
import subprocess

import pytest
from jax.profiler import ProfileData
from servers import COMMAND, KEY, PATIENCE, Server

from tpu_serve.cli import vllm_flags
from tpu_serve.cli.flags import given
from tpu_serve.cli.main import parse
from tpu_serve.config import EngineConfig
from tpu_serve.serving.config import ServerConfig

PASTED = """serve --model Qwen/Qwen3 --served-model-name a b -tp 4 -pp 2 --max-model-len 32K --max_num_seqs=256
    --max-num-batched-tokens 2k --block-size 128 --gpu-memory-utilization 0.95 --swap_space 16 --enforce-eager
    --max-seq-len-to-capture 8192 --trust-remote-code --disable-log-requests --distributed-executor-backend ray
    --enable-auto-tool-choice --tool-call-parser qwen3_coder --reasoning-parser deepseek_r1 --no-enable-prefix-caching
    --enable-chunked-prefill --no-async-scheduling --download-dir /data --quantization compressed-tensors
    --limit-mm-per-prompt.image 2 --limit-mm-per-prompt.video=0"""


def execute(*words):
    return subprocess.run([COMMAND, *words], capture_output=True, text=True, timeout=PATIENCE, check=False)


def test_each_pasted_flag_is_honoured_or_logged_as_ignored(caplog):
    arguments = parse(shlex.split(PASTED))
    with caplog.at_level(logging.INFO):
        vllm_flags.report_ignored(arguments)
    assert [line.partition(" is ignored: ")[0] for line in caplog.messages] == [
        "--swap-space",
        "--enforce-eager",
        "--max-seq-len-to-capture",
        "--trust-remote-code",
        "--distributed-executor-backend",
        "--enable-chunked-prefill",
        "--quantization compressed-tensors",
    ]
    assert EngineConfig(**given(arguments, EngineConfig)) == EngineConfig(
        tensor_parallel_size=4,
        pipeline_parallel_size=2,
        max_model_len=32768,
        max_num_seqs=256,
        max_num_batched_tokens=2000,
        block_size=128,
        gpu_memory_utilization=0.95,
        reasoning_parser="deepseek_r1",
        enable_prefix_caching=False,
        async_scheduling=False,
        download_dir="/data",
        limit_mm_per_prompt=dict(image=2, video=0),
    )
    server = ServerConfig(**given(arguments, ServerConfig))
    assert (server.served_model_name, server.tool_call_parser) == (["a", "b"], "qwen3_coder")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--nnodes 2", "--num-processes"),
        ("--pipeline-partition 1+1", "3,8,27,8"),
        (f"--hf-token {KEY}", "HF_TOKEN"),
        (f"--apikey={KEY}", "--apikey"),
        ("--api-key ''", "not empty"),
        ("--model other", "differ"),
        ("--enable-auto-tool-choice", "--tool-call-parser"),
        ("--tool-call-parser mistral", "'hermes', 'glm45' or 'qwen3_coder'"),
        ("--dtype half", "'bfloat16'"),
        ("--chat-template missing.jinja", "missing.jinja"),
        ("--chat-template '{% if %}'", "line 1"),
        ("--ssl-keyfile key.pem", "--ssl-certfile"),
        ("--ssl-certfile missing.pem", "missing.pem"),
        ("--ssl-certfile FOLDER/config.json", "PEM"),
        ("--port BUSY", "--port"),
        ("--grpc-port BUSY", "--grpc-port"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(qwen, flags, named):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as busy:
        flags = flags.replace("BUSY", str(busy.getsockname()[1])).replace("FOLDER", str(qwen.folder))
        done = execute("serve", qwen.folder, "--port=0", "--grpc-port=0", *shlex.split(flags))
    assert (done.returncode, done.stderr.count("\n"), KEY in done.stderr) == (2, 1, False), done.stderr
    assert named in done.stderr


def test_a_refused_model_ends_the_server(tmp_path):
    done = execute("serve", tmp_path, "--port=0", "--grpc-port=0")
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert "config.json" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_bench_reports_the_work_that_the_server_did(server, protocol):
    url = server.url if protocol == "http" else f"grpc://{server.target}"
    load = ["--num-prompts=6", "--input-len=20", "--output-len=30", "--max-concurrency=3", "--request-rate=100"]
    server.wait_until_idle()
    before = [server.metric(f"{kind}_tokens_total") for kind in ("prompt", "generation")]
    report = json.loads(execute("bench", url, *load, "--api-key", KEY, "--json").stdout)
    assert [server.metric(f"{kind}_tokens_total") for kind in ("prompt", "generation")] == [
        before[0] + 120,
        before[1] + 180,
    ]
    assert report["output_tokens_per_second"] * report["seconds"] == pytest.approx(180)
    for figure in ("time_to_first_token_ms", "inter_token_latency_ms"):
        assert 0 < report[figure]["p50"] <= report[figure]["p90"] <= report[figure]["p99"] < 1000 * report["seconds"]

    too_long = execute("bench", url, "--api-key", KEY, "--num-prompts=2", "--input-len=9000")
    assert too_long.returncode == 1 and "2 request(s) failed" in too_long.stderr and "too long" in too_long.stderr
    keyless = execute("bench", url)
    assert (keyless.returncode, "API key" in keyless.stderr) == (2, True)
    untraced = execute("bench", url, "--api-key", KEY, "--profile")
    assert untraced.returncode == 2 and ("--profile-dir" if protocol == "http" else "HTTP URL") in untraced.stderr


@pytest.mark.slow
def test_bench_records_a_trace_of_a_server_that_drafts(qwen, tmp_path):
    drafts = json.dumps(dict(method="ngram", num_speculative_tokens=2, prompt_lookup_max=1))
    flags = ["--profile-dir", tmp_path / "new", "--speculative-config", drafts, "--max-num-batched-tokens=4"]
    with Server(qwen.folder, *flags) as server:
        assert server.ready().http.post("/stop_profile").status_code == 409
        assert execute("bench", server.url, "--profile", "--num-prompts=2", "--input-len=60").returncode == 0
        assert server.metric("spec_decode_num_draft_tokens_total") > server.metric("spec_decode_num_drafts_total") > 0
        assert [server.http.post("/start_profile").status_code for _ in range(2)] == [200, 409]
        (trace,) = tmp_path.rglob("*.xplane.pb")
        assert server.stop() == 0
    lines = (line for plane in ProfileData.from_file(str(trace)).planes for line in plane.lines)
    assert sum("ffi_call" in event.name for line in lines for event in line.events) > 64


def test_a_scheduling_policy_is_not_accepted_in_silence(caplog):
    vllm_flags.report_ignored(parse(["serve", "model", "--scheduling-policy", "fcfs"]))
    assert "--scheduling-policy is ignored" in caplog.text

"""Runs multi-host groups as real processes on loopback, and checks the handshake between hosts."""

import random
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import grpc
import pytest
import tiny
from engine.test_images import data_url, noise, saved
from servers import PATIENCE, Server, wait_for

from tpu_serve import SamplingParams, StructuredOutputsParams
from tpu_serve.errors import ConfigError
from tpu_serve.runner.hosts import links

SMALL = ["--max-model-len=512", "--max-num-seqs=4", "--max-num-batched-tokens=4"]
GREEDY = dict(temperature=0, ignore_eos=True)
PATTERN = "([a-f][0-9]){20}"
VARIABLE, SECRET = "TPU_SERVE_GROUP_SECRET", "sixteen-bytes-ok"


class Follower(Server):
    """A follower's process. It opens no port, so entering the context waits for none."""

    def __enter__(self):
        return self


def free_ports():
    """Returns the first of two consecutive free ports, below the range that the system assigns by itself."""
    while True:
        port = random.SystemRandom().randrange(20000, 29000)
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + 1)),
        ):
            return port


@contextmanager
def group(*hosts, devices=1):
    """Starts a group and yields its processes. Each of `hosts` is a tuple of a model and that host's extra flags."""
    common = [*SMALL, f"--coordinator-address=127.0.0.1:{free_ports()}", f"--num-processes={len(hosts)}"]
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                (Follower if index else Server)(
                    model.folder, *common, f"--process-id={index}", *flags, JAX_NUM_CPU_DEVICES=str(devices)
                )
            )
            for index, (model, *flags) in enumerate(hosts)
        ]


def statuses(hosts):
    """Waits for the hosts to exit, and returns their exit statuses."""
    return [host.process.wait(PATIENCE) for host in hosts]


def tokens_of(responses):
    return [token for response in responses for choice in response.choices for token in choice.token_ids]


@pytest.mark.slow
def test_two_hosts_match_a_single_host_and_drain_together(tmp_path):
    """The vision tower, the LM head and the grammar masks are sharded over both hosts.

    The group's size and ranks come from the environment variables of a LeaderWorkerSet.
    """
    model = tiny.write(tmp_path, "qwen3_vl_moe")
    picture = {"type": "image_url", "image_url": {"url": data_url(saved(noise(24, 33)))}}
    messages = [{"role": "user", "content": [{"type": "text", "text": "See"}, picture]}]
    sampling = dict(GREEDY, max_tokens=12, frequency_penalty=0.5)
    with model.llm(max_num_batched_tokens=4) as llm:
        params = SamplingParams(**sampling, structured_outputs=StructuredOutputsParams(regex=PATTERN))
        image_tokens = llm.chat(messages, params, use_tqdm=False)[0].outputs[0].token_ids
        long_tokens = tiny.run(llm, [[1, 2, 3]], max_tokens=100)[0].outputs[0].token_ids

    flags = [*SMALL, "-tp=4", "--mm-processor-kwargs.max_pixels=4096"]
    environment = dict(LWS_LEADER_ADDRESS=f"127.0.0.1:{free_ports()}", LWS_GROUP_SIZE="2", JAX_NUM_CPU_DEVICES="2")
    with (
        Follower(model.folder, *flags, LWS_WORKER_INDEX="1", **environment) as follower,
        Server(model.folder, *flags, LWS_WORKER_INDEX="0", **environment) as leader,
    ):
        body = dict(sampling, messages=messages, guided_regex=PATTERN, return_token_ids=True)
        assert (
            leader.ready().http.post("/v1/chat/completions", json=body).json()["choices"][0]["token_ids"]
            == image_tokens
        )

        stream = leader.client.generate_stream([1, 2, 3], max_tokens=100, **GREEDY)
        first = next(stream)
        follower.process.send_signal(signal.SIGTERM)
        leader.logged("Finishing 1 open call")
        leader.process.send_signal(signal.SIGTERM)  # this is the leader's first signal, so it aborts no call
        assert tokens_of([first, *stream]) == long_tokens
        assert statuses([leader, follower]) == [0, 0]
        assert "Listening" not in follower.log and "Traceback" not in leader.log + follower.log


@pytest.mark.slow
def test_stages_on_three_hosts_and_then_a_follower_dies(tmp_path):
    model = tiny.write(tmp_path, num_hidden_layers=3)
    with group(*[(model, "-pp=2", "-tp=3")] * 3, devices=2) as (leader, survivor, victim):
        prompts = [tiny.random_prompt(length, length) for length in (19, 2, 7)]
        streams = [leader.ready().client.generate_stream(prompt, max_tokens=8, **GREEDY) for prompt in prompts]
        assert list(map(tokens_of, streams)) == [model.greedy(prompt, 8) for prompt in prompts]

        stream = leader.client.generate_stream([1], max_tokens=500, **GREEDY)
        next(stream)
        victim.process.kill()
        with pytest.raises(grpc.RpcError) as caught:
            list(stream)
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        assert all(statuses([leader, survivor]))
        assert "host 2 is gone" in leader.log


def test_a_follower_that_restarts_while_the_group_forms_replaces_its_old_link():
    port = free_ports()
    with ThreadPoolExecutor() as threads:
        accepted = threads.submit(links.accept_followers, "127.0.0.1", port, 3)
        first, second, _ = (links.join("127.0.0.1", port, index, 3) for index in (1, 1, 2))
        accepted.result(PATIENCE)[1].send(links.encode(["welcome"]))
    assert (first.receive(), second.receive()) == (["refused", "two hosts have the process_id 1"], ["welcome"])


def in_background(function, *arguments):
    """Runs a function and returns its future. It uses a daemon thread, so that a failed test cannot hang the run."""
    future = Future()

    def call():
        try:
            future.set_result(function(*arguments))
        except Exception as error:  # noqa: BLE001
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


@pytest.fixture
def waiting_leader(monkeypatch, caplog):
    """Starts a leader that has a secret and waits for one follower. Returns its port and a future of its links."""
    monkeypatch.setenv(VARIABLE, SECRET)
    caplog.set_level("INFO", links.logger.name)
    port = free_ports()
    accepted = in_background(links.accept_followers, "127.0.0.1", port, 2)
    wait_for(lambda: "Waiting for 1 more host" in caplog.text)
    return port, accepted


def assert_a_follower_still_joins(port, accepted):
    link = in_background(links.join, "127.0.0.1", port, 1, 2)
    accepted.result(PATIENCE)[1].send(links.encode(["a prompt"]))
    assert in_background(link.result(PATIENCE).receive).result(PATIENCE) == ["a prompt"]


def read_until_closed(connection):
    connection.settimeout(PATIENCE)
    data = b""
    with suppress(ConnectionResetError):
        while received := connection.recv(4096):
            data += received
    return data


@pytest.mark.parametrize("secret", ["", SECRET[:-1]])
@pytest.mark.parametrize("side", [(links.accept_followers, 2), (links.join, 1, 2)], ids=["leader", "follower"])
def test_off_loopback_each_host_needs_a_long_secret(monkeypatch, side, secret):
    monkeypatch.setenv(VARIABLE, secret)
    monkeypatch.setattr(links, "JOIN_SECONDS", 0)
    with pytest.raises(ConfigError, match=VARIABLE) as caught:
        side[0]("0.0.0.0", free_ports(), *side[1:])
    assert SECRET[:-1] not in str(caught.value)


@pytest.mark.parametrize(("secret", "count"), [("", 2), (SECRET.upper(), 2), (SECRET.upper(), 3)])
def test_a_host_with_another_secret_is_turned_away_and_the_leader_goes_on(
    waiting_leader, monkeypatch, caplog, secret, count
):
    with monkeypatch.context() as follower_environment:
        follower_environment.setenv(VARIABLE, secret)
        for _ in range(2):
            with pytest.raises(ConfigError, match=f"host 0 does not have this host's {VARIABLE}"):
                links.join("127.0.0.1", waiting_leader[0], 1, count)
    assert_a_follower_still_joins(*waiting_leader)
    assert caplog.text.count("turned away") == 1 and SECRET not in caplog.text.lower()


def test_silence_and_garbage_neither_end_nor_block_the_leader(waiting_leader):
    """More outsiders connect than the leader keeps open, and all stay connected while the follower joins."""
    payloads = [b"", b"\0", b"GET / HTTP/1.1\r\n\r\n", b"tpu-serve host\n\1\0\0\0\3\0\0\0", b"\xff" * 5000]
    with ExitStack() as stack:
        outsiders = []
        for payload in payloads * 70:
            outsiders.append(stack.enter_context(socket.create_connection(("127.0.0.1", waiting_leader[0]))))
            outsiders[-1].sendall(payload)
        socket.create_connection(("127.0.0.1", waiting_leader[0])).close()
        assert_a_follower_still_joins(*waiting_leader)
        assert not any(b"a prompt" in read_until_closed(outsider) for outsider in outsiders)


def test_a_false_leader_gains_nothing_from_a_followers_answer(waiting_leader):
    """The false leader relays a real challenge, reflects the follower's proof, and replays the answer to the leader."""
    address = ("127.0.0.1", waiting_leader[0])
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(address) as first:
        joined = in_background(links.join, *listener.getsockname(), 1, 2)
        with listener.accept()[0] as follower:
            first.settimeout(PATIENCE)
            follower.sendall(first.recv(4096))
            answer = follower.recv(4096)
            follower.sendall(answer[-32:])
            with pytest.raises(ConfigError, match=VARIABLE):
                joined.result(PATIENCE)
    assert SECRET.encode() not in answer
    with socket.create_connection(address) as second:
        second.sendall(answer)
        assert read_until_closed(second).endswith(bytes(32))
    assert_a_follower_still_joins(*waiting_leader)


def test_a_follower_reconnects_if_it_is_dropped_but_not_if_another_program_answers():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        joined = in_background(links.join, *listener.getsockname(), 1, 2)
        listener.accept()[0].close()
        with listener.accept()[0] as follower:
            follower.sendall(b"220 This is a mail server. " * 4)
            with pytest.raises(ConfigError, match="another program"):
                joined.result(PATIENCE)


@pytest.mark.slow
def test_an_idle_leader_notices_a_dead_follower_and_ignores_outsiders(qwen):
    port = free_ports()
    flags = [*SMALL, "-pp=2", f"--coordinator-address=127.0.0.1:{port}", "--num-processes=2"]
    with Server(qwen.folder, *flags, "--process-id=0", JAX_NUM_CPU_DEVICES="1") as leader:
        leader.logged("Waiting for 1 more host")
        with socket.create_connection(("127.0.0.1", port + 1)) as outsider:
            outsider.sendall(b"GET / HTTP/1.1\r\nhost: a\r\n\r\n")
        with Follower(qwen.folder, *flags, "--process-id=1", JAX_NUM_CPU_DEVICES="1") as follower:
            assert leader.ready().client.generate([1], max_tokens=8, **GREEDY).choices[0].token_ids == qwen.greedy(
                [1], 8
            )
            follower.process.kill()
            assert statuses([leader]) == [1]
            assert "error: host 1 is gone" in leader.log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "failed"), [("", False), ("llm.close(); sys.stdin.read()", False), ("os.kill(os.getpid(), 9)", True)]
)
def test_one_script_runs_on_every_host(qwen, ending, failed):
    script = f"""
import os, sys, tpu_serve
llm = tpu_serve.LLM(sys.argv[1], dtype="float32", tensor_parallel_size=2, max_num_batched_tokens=1,
    coordinator_address="127.0.0.1:{free_ports()}", num_processes=2, process_id=int(sys.argv[2]))
params = tpu_serve.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
print("tokens", llm.generate(dict(prompt_token_ids=[1]), params)[0].outputs[0].token_ids, flush=True)
{ending}
"""
    command = ["env", "JAX_NUM_CPU_DEVICES=1", sys.executable, "-c", script, qwen.folder]
    hosts = [
        subprocess.Popen([*command, index], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for index in "01"
    ]
    try:
        printed = [host.communicate(timeout=PATIENCE)[0] for host in hosts[::-1]][::-1]  # the follower ends first
    finally:
        for host in hosts:
            host.kill()
    assert f"tokens {qwen.greedy([1], 8)}" in printed[0] and "tokens" not in printed[1]
    assert [host.returncode != 0 for host in hosts] == [failed, failed]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edits", "flags", "message"),
    [
        ({}, ["--block-size=8"], "block_size is None on host 0, but 8 on host 1"),
        (dict(config=lambda c: c.update(rms_norm_eps=0.5)), [], "rms_norm_eps is 0.0001 on host 0, but 0.5 on host 1"),
        (dict(tensors=lambda t: [each.mul_(2) for each in t.values()]), [], "a sample of the weights is"),
        (dict(config=lambda c: c.pop("hidden_size")), [], "hidden_size is missing"),
        ({}, ["--num-processes=3"], "num_processes is 2 on host 0, but 3 on host 1"),
    ],
)
def test_hosts_that_disagree_all_say_so(qwen, tmp_path, edits, flags, message):
    with group((qwen, "-tp=2"), (qwen.edited(tmp_path / "copy", **edits), "-tp=2", *flags)) as hosts:
        assert statuses(hosts) == [2, 2]
        for host in hosts:
            assert message in host.log.splitlines()[-1] and "Traceback" not in host.log

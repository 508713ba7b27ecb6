"""Tests that one client of a real server can neither delay the others nor learn about them. No test measures time."""

import asyncio
import itertools
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
import uvloop
from heavy_clients import head, request, send, status_of
from servers import KEY, METADATA, PATIENCE, Server, vllm_request, wait_for
from smg_grpc_proto.generated.vllm_engine_pb2 import AbortRequest, GetServerInfoRequest
from tiny import random_prompt

from tpu_serve import Client
from tpu_serve.serving.admission import MAX_FULL_SIZE_REQUESTS
from tpu_serve.serving.call import CallError, Choice
from tpu_serve.serving.config import ServerConfig
from tpu_serve.serving.http.replies import CompletionWriter
from tpu_serve.serving.http.requests import CompletionRequest
from tpu_serve.serving.http.server import HttpServer
from tpu_serve.serving.job import Job, ThreadPools
from tpu_serve.serving.preparation import Preparer
from tpu_serve.serving.service import Service

OTHER_KEY = [("authorization", "Bearer other-key")]
PLACES, MAX_REQUEST_BYTES = 32, 2**17


@pytest.fixture(scope="module")
def keyless(long_qwen):
    flags = ["--max-num-seqs=4", f"--max-num-queued-reqs={PLACES - 4}", f"--max-request-bytes={MAX_REQUEST_BYTES}"]
    flags += ["--max-num-batched-tokens=16", '--allowed-origins=["https://app.test"]']
    with Server(long_qwen.folder, *flags) as server:
        yield server.ready()
        assert (server.stop(), "Traceback" in server.log) == (0, False)


def open_calls(server):
    return server.vllm.GetServerInfo(GetServerInfoRequest()).active_requests


@pytest.mark.parametrize("heavy", [dict(prompt=random_prompt(8000), max_tokens=1), dict(n=128, max_tokens=8000)])
def test_a_short_request_ends_before_any_sequence_of_a_heavy_one(server, qwen, heavy):
    server.wait_until_idle()
    ended = server.metric("request_success_total", finished_reason="length")
    call = server.vllm.Generate(vllm_request(**heavy), metadata=METADATA)
    wait_for(lambda: server.metric("num_requests_running") == min(heavy.get("n", 1), 4))
    try:
        (short,) = server.client.generate(random_prompt(5), temperature=0, max_tokens=2, ignore_eos=True).choices
        assert server.metric("request_success_total", finished_reason="length") == ended + 1
    finally:
        call.cancel()
    assert short.token_ids == qwen.greedy(random_prompt(5), 2)


def test_completions_that_lose_their_slots_to_another_call_are_unchanged(server):
    fields = dict(n=6, seed=3, max_tokens=400, ignore_eos=True, frequency_penalty=1)
    server.wait_until_idle()
    expected, preemptions = server.client.generate("a", **fields).choices, server.metric("num_preemptions_total")
    got = [[] for _ in expected]
    for index, reply in enumerate(server.client.generate_stream("a", **fields)):
        if index == 0:
            server.client.generate("b", n=2, max_tokens=1)
        for choice in reply.choices:
            got[choice.index] += choice.token_ids
    assert got == [choice.token_ids for choice in expected] and server.metric("num_preemptions_total") > preemptions


def test_connections_that_send_only_headers_take_no_place(keyless):
    with ExitStack() as connections:
        for _ in range(2 * PLACES):
            connections.enter_context(send(keyless, head(100)))
        wait_for(lambda: open_calls(keyless) >= PLACES)
        assert status_of(send(keyless, request(prompt="a", max_tokens=1))) == 200


def test_stalled_uploads_are_evicted_for_a_complete_one(keyless):
    wait_for(lambda: not open_calls(keyless))
    with ExitStack() as connections:
        stalled = head(MAX_REQUEST_BYTES) + b" " * (MAX_REQUEST_BYTES - 1)
        uploads = [connections.enter_context(send(keyless, stalled)) for _ in range(MAX_FULL_SIZE_REQUESTS)]
        wait_for(lambda: open_calls(keyless) == MAX_FULL_SIZE_REQUESTS)
        assert (
            keyless.http.post("/v1/completions", content=b'{"prompt": "a"}'.ljust(MAX_REQUEST_BYTES)).status_code == 200
        )
        wait_for(lambda: open_calls(keyless) == MAX_FULL_SIZE_REQUESTS - 1)
        statuses = [upload.sendall(b" ") or status_of(upload) for upload in uploads]
        assert sorted(statuses) == [400] * (MAX_FULL_SIZE_REQUESTS - 1) + [429]  # A body of spaces is not JSON.


def test_calls_of_many_sequences_leave_the_last_places_to_others(keyless):
    def start(n):
        call = keyless.vllm.Generate(vllm_request(n=n, max_tokens=8000, stream=True))
        calls.callback(call.cancel)
        return next(call)

    wait_for(lambda: not open_calls(keyless))
    with ExitStack() as calls:
        start(PLACES - 8)
        with pytest.raises(grpc.RpcError, match="queue is full"):
            start(7)
        for n in (6, 1, 1):
            start(n)
        with pytest.raises(grpc.RpcError, match="queue is full"):
            start(1)
    wait_for(lambda: not open_calls(keyless))


def test_small_work_does_not_queue_behind_large_and_abandoned_work_is_dropped():
    release, begun = threading.Event(), []

    async def main():
        pools = ThreadPools()
        *large, small = jobs = [Job(pools, 0) for _ in range(21)]
        for job in large:
            job.request_bytes = 2**24
        *blocked, quick = [
            asyncio.create_task(job.run(int if job is small else lambda: (begun.append(1), release.wait())))
            for job in jobs
        ]
        try:
            assert await asyncio.wait_for(quick, PATIENCE) == 0
            for job in large:
                job.fail(CallError(408, "the client has left"))
            errors = await asyncio.wait_for(asyncio.gather(*blocked, return_exceptions=True), PATIENCE)
        finally:
            release.set()
        pools.requests[-1].shutdown()
        return set(map(str, errors))

    assert asyncio.run(main()) == {"the client has left"} and len(begun) <= 2


def test_a_probe_behind_a_burst_of_connections_waits_few_iterations_of_the_loop():
    """Counts iterations of the event loop, each of which takes milliseconds on a busy server."""

    async def iterations_until_answered(listener, probe):
        server = HttpServer(Service("model", ServerConfig(), None), listener, 0)
        serving = asyncio.create_task(server.serve_forever())
        for iteration in itertools.count():
            await asyncio.sleep(0)
            try:
                reply = probe.recv(100, socket.MSG_DONTWAIT)
            except BlockingIOError:
                continue
            server.should_exit = True
            await serving
            return iteration, reply

    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener, ExitStack() as stack:
        *_, probe = [stack.enter_context(socket.create_connection(listener.getsockname())) for _ in range(400)]
        probe.sendall(b"GET /live HTTP/1.1\r\nhost: localhost\r\n\r\n")
        iterations, reply = uvloop.run(iterations_until_answered(listener, probe))
    assert reply.startswith(b"HTTP/1.1 200") and iterations < 100


def test_an_echo_of_several_batches_arrives_whole(server):
    prompts = [random_prompt(2100, seed) for seed in (1, 2)]
    fields = dict(prompt=prompts, n=20, echo=True, max_tokens=0, return_token_ids=True)
    texts = [server.http.post("/detokenize", json=dict(tokens=prompt)).json()["prompt"] for prompt in prompts]
    unstreamed = server.http.post("/v1/completions", json=fields).json()["choices"]
    events = server.http.post("/v1/completions", json=fields | dict(stream=True)).content.split(b"\n\n")[:-2]
    streamed = [choice for event in events for choice in json.loads(event[6:])["choices"]]
    for choices in (unstreamed, sorted(streamed, key=lambda choice: choice["index"])):
        got = [(choice["index"], choice["text"], choice["prompt_token_ids"]) for choice in choices]
        assert got == [(i, texts[i // 20], prompts[i // 20]) for i in range(40)]


def test_an_echo_is_decoded_once_for_all_completions_and_off_the_event_loop(llm, monkeypatch):
    intake, threads = llm._engine.intake, []
    monkeypatch.setattr(intake.tokenizer, "decode", lambda _: threads.append(threading.current_thread()) or "")
    body = json.dumps(dict(prompt=[[1] * 100, [2] * 100], n=128, echo=True)).encode()
    call, options = CompletionRequest.parse(body)
    preparer = Preparer(intake, ServerConfig())

    async def reply():
        job = Job(ThreadPools(), 0)
        job.num_unfinished, job.repeats_prompt = 256, True
        requests = [generation.request for generation, _ in preparer.prepare(call, preparer.sampling_params(call))]
        for index in range(256):
            job.put(Choice(index, requests[index // 128], first=True, finish_reason="length"))
        writer = CompletionWriter(call, options, "model", job.usage, intake)
        return json.loads(b"".join(writer.full_reply(await job.result(writer.choices))))

    assert len(asyncio.run(reply())["choices"]) == 256
    assert len(threads) == 2 and threading.current_thread() not in threads


def test_a_reply_of_several_batches_is_one_message_over_grpc(server):
    reply = server.client.generate("abc", n=24, max_tokens=50, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    assert [(choice.index, len(choice.logprobs)) for choice in reply.choices] == [(i, 50) for i in range(24)]
    assert (len(reply.prompt_logprobs), reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 3, 1200)


def test_each_key_has_its_own_prefix_cache(server):
    prompt = random_prompt(40, 79)

    def over_http(headers, **fields):
        reply = server.http.post("/v1/completions", json=dict(prompt=prompt, max_tokens=1) | fields, headers=headers)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    def over_grpc(key):
        with Client(server.target, api_key=key) as client:
            return client.generate(prompt, max_tokens=1).usage.cached_tokens

    assert [over_http(METADATA), over_grpc("other-key"), over_grpc(KEY), over_http(OTHER_KEY)] == [0, 0, 32, 32]
    prompt = random_prompt(40, 80)
    over_http(METADATA)
    assert [over_http(OTHER_KEY, cache_salt=salt) for salt in ("1", "1:", "\b\b1:")] == [0, 0, 0]
    assert next(server.vllm.Generate(vllm_request(prompt), metadata=OTHER_KEY)).complete.cached_tokens == 0


def test_a_key_cannot_abort_the_requests_of_another(server):
    call = server.vllm.Generate(vllm_request(request_id="mine", stream=True, max_tokens=300), metadata=METADATA)
    next(call)
    server.vllm.Abort(AbortRequest(request_ids=["mine"]), metadata=OTHER_KEY)
    assert list(call)[-1].complete.finish_reason == "length"


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("rebound.test:8000", "http://rebound.test:8000", 403),
        ("rebound.test:8000", None, 403),  # A web page's GET has no Origin header.
        ("localhost.rebound.test", None, 403),
        ("127.0.0.1.rebound.test", None, 403),
        ("printer", "http://printer", 403),
        ("printer", "null", 403),
        ("my-machine:8000", None, 200),
        ("LOCALHOST:8000", "http://localhost:3000", 200),
        ("[::1]:8000", None, 200),
        ("app.test", "https://app.test", 200),
    ],
)
def test_a_keyless_server_on_loopback_answers_only_to_its_own_names(keyless, host, origin, status):
    """The host names appear only in headers. Every request goes to the server's own address."""
    headers = dict(host=host) | (dict(origin=origin) if origin else {})
    replies = [keyless.http.get(path, headers=headers) for path in ("/v1/models", "/metrics")]
    replies.append(keyless.http.post("/tokenize", json=dict(prompt="a"), headers=headers))
    assert [reply.status_code for reply in replies] == [status] * 3


def test_a_server_with_a_key_answers_to_any_name(server):
    assert server.http.get("/v1/models", headers=dict(host="proxy.test")).status_code == 200


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "distinct"), [((), 2), (("--seed=0",), 1)])
def test_servers_sample_differently_unless_they_are_given_a_seed(qwen, flags, distinct):
    def first_completion(_):
        with Server(qwen.folder, "--max-num-batched-tokens=1", *flags) as server:
            return tuple(server.ready().client.generate("a", max_tokens=30, ignore_eos=True).choices[0].token_ids)

    with ThreadPoolExecutor(2) as threads:
        assert len(set(threads.map(first_completion, range(2)))) == distinct

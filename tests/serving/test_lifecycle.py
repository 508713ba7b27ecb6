"""Tests a real server's start-up, overload, drain and failure, and clients that disconnect or never read."""

import json
import signal
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import httpx
import openai
import pytest
import trustme
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from servers import KEY, METADATA, PATIENCE, PROMPT, Server, vllm_request, wait_for
from smg_grpc_proto.generated.vllm_engine_pb2 import GetServerInfoRequest, HealthCheckRequest
from tiny import random_prompt

from tpu_serve import Client

TOKENS = random_prompt(5, 6)
GREEDY = dict(temperature=0, ignore_eos=True)


def post_without_reading(server, **fields):
    body = json.dumps(dict(prompt=PROMPT, max_tokens=8000) | GREEDY | fields)
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", server.port))
    head = f"POST /v1/completions HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {KEY}\r\ncontent-length: {len(body)}"
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


def open_calls(server):
    return server.vllm.GetServerInfo(GetServerInfoRequest(), metadata=METADATA).active_requests


def sequences(server):
    return server.metric("num_requests_waiting") + server.metric("num_requests_running")


def tokens_over_http(server, **fields):
    body = GREEDY | dict(return_token_ids=True)
    reply = server.openai.completions.create(model="", prompt=TOKENS, max_tokens=8, extra_body=body, **fields)
    return [token for chunk in (reply if fields.get("stream") else [reply]) for token in chunk.choices[0].token_ids]


def tokens_over_grpc(server):
    return server.client.generate(TOKENS, max_tokens=8, **GREEDY).choices[0].token_ids


def health(server):
    standard = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest()).status
    vllms = server.vllm.HealthCheck(HealthCheckRequest()).healthy
    return server.http.get("/health").status_code, standard == health_pb2.HealthCheckResponse.SERVING, vllms


def refusals(server):
    with pytest.raises(openai.APIStatusError) as over_http:
        tokens_over_http(server)
    with pytest.raises(grpc.RpcError) as over_grpc:
        tokens_over_grpc(server)
    return over_http.value.status_code, over_grpc.value.code()


@contextmanager
def faulty(model, folder, *flags):
    command = (sys.executable, Path(__file__).parents[1] / "faulty.py")
    with (
        ThreadPoolExecutor() as threads,
        Server(model.folder, "--max-num-batched-tokens=1", *flags, command=command, FAULTS=str(folder)) as server,
    ):
        yield server, threads


def stalled_calls(server, threads, folder):
    """Stalls the engine, and returns the futures of three calls that wait for it."""
    (folder / "hold").touch()
    calls = [threads.submit(tokens_over_http, server, stream=stream) for stream in (False, True)]
    calls.append(threads.submit(tokens_over_grpc, server))
    wait_for(lambda: sequences(server) == 3)
    return calls


def test_after_200_streams_are_cancelled_or_abandoned_every_block_is_free(server, qwen):
    server.wait_until_idle()
    aborted, finished = (server.metric("request_success_total", finished_reason=why) for why in ("abort", "length"))
    for _ in range(5):
        native = server.client.generate_stream(PROMPT, max_tokens=8000, **GREEDY)
        next(native)
        request = vllm_request(stream=True, max_tokens=8000)
        calls = [server.vllm.Generate(request, metadata=METADATA) for _ in range(15)]
        connections = [post_without_reading(server, stream=i > 3) for i in range(24)]
        wait_for(lambda: sequences(server) == 40)
        assert server.metric("kv_cache_usage_perc") > 0
        for end in [*(each.close for each in connections), *(each.cancel for each in calls), native.close][::-1]:
            end()
        server.wait_until_idle()
    assert server.metric("request_success_total", finished_reason="abort") - aborted == 200
    assert server.metric("request_success_total", finished_reason="length") == finished
    assert (open_calls(server), tokens_over_grpc(server)) == (0, qwen.greedy(TOKENS, 8))


@pytest.mark.slow
def test_a_short_soak():
    subprocess.run([sys.executable, Path(__file__).parents[1] / "soak.py", "--requests=600", "--scale=0.1"], check=True)


def test_a_deadline_stops_the_work(server):
    finished = server.metric("request_success_total", finished_reason="length")
    with Client(server.target, api_key=KEY, timeout=0.3) as client, pytest.raises(grpc.RpcError) as caught:
        client.generate(PROMPT, n=4, max_tokens=8000, **GREEDY)
    server.wait_until_idle()
    assert caught.value.code() == StatusCode.DEADLINE_EXCEEDED
    assert server.metric("request_success_total", finished_reason="length") == finished


def test_clients_that_never_read_hold_up_no_one(server, qwen):
    """The unread replies are far larger than the sockets' buffers, yet they are generated to the end."""
    server.wait_until_idle()
    finished = server.metric("request_success_total", finished_reason="length")
    large = dict(stream=True, logprobs=20, n=16, max_tokens=600)
    with post_without_reading(server, return_tokens_as_token_ids=True, **large):
        narrow = grpc.insecure_channel(server.target, [("grpc.http2.bdp_probe", 0)])
        request = vllm_request(**large | dict(n=4)).SerializeToString()
        unread = narrow.unary_stream("/vllm.grpc.engine.VllmEngine/Generate")(request, metadata=METADATA)
        wait_for(lambda: server.metric("request_success_total", finished_reason="length") == finished + 20)
        assert (open_calls(server), server.metric("kv_cache_usage_perc")) == (2, 0)
        assert tokens_over_http(server, stream=True) == tokens_over_grpc(server) == qwen.greedy(TOKENS, 8)
        assert len(list(unread)) < 1200  # The buffered output arrives in a few large pieces.
    wait_for(lambda: open_calls(server) == 0)


def test_from_loading_through_overload_to_a_drain(qwen, tmp_path):
    (tmp_path / "loading").touch()
    with faulty(qwen, tmp_path, "--max-num-queued-reqs=2") as (server, threads):
        assert server.url.startswith("http://127.0.0.1:") and server.target.startswith("127.0.0.1:")
        assert (health(server), sequences(server)) == ((503, False, False), 0)
        assert refusals(server) == (503, StatusCode.UNAVAILABLE)
        (tmp_path / "loading").unlink()
        assert health(server.ready()) == (200, True, True)

        calls = stalled_calls(server, threads, tmp_path)
        assert refusals(server) == (429, StatusCode.RESOURCE_EXHAUSTED)
        assert health(server) == (200, True, True) and server.openai.models.list().data

        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: health(server) == (503, False, False))
        assert refusals(server) == (503, StatusCode.UNAVAILABLE)
        (tmp_path / "hold").unlink()
        assert [call.result() for call in calls] == [qwen.greedy(TOKENS, 8)] * 3
        assert (server.process.wait(PATIENCE), "Traceback" in server.log) == (0, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "flag", "status", "logged"),
    [
        ("dies", "--step-timeout=300", 1, "the device is gone"),
        ("hangs", "--step-timeout=3", 1, "--step-timeout"),
        ("outlasts the drain", "--shutdown-timeout=0.5", 0, "Finishing 3"),
    ],
)
def test_waiting_calls_end_when_the_engine(qwen, tmp_path, end, flag, status, logged):
    with faulty(qwen, tmp_path, flag) as (server, threads):
        unstreamed, streamed, over_grpc = stalled_calls(server.ready(), threads, tmp_path)
        if end == "dies":
            (tmp_path / "hold").rename(tmp_path / "die")
        elif end == "outlasts the drain":
            server.process.send_signal(signal.SIGTERM)
        assert (unstreamed.exception().status_code, streamed.exception().body["code"]) == (503, 503)
        assert over_grpc.exception().code() == StatusCode.UNAVAILABLE
        if status:
            wait_for(lambda: health(server) == (503, False, False))
            assert server.http.get("/live").status_code == 503
        assert (server.process.wait(PATIENCE), logged in server.log) == (status, True)


def test_a_drain_waits_for_a_large_reply_to_be_read(qwen):
    with Server(qwen.folder, "--max-num-batched-tokens=1") as server:
        asked = dict(prompt="a" * 200, n=48, max_tokens=1, prompt_logprobs=20)
        with server.ready().http.stream("POST", "/v1/completions", json=asked) as reply:
            server.process.send_signal(signal.SIGTERM)
            server.logged("Finishing 1 open")
            assert len(json.loads(reply.read())["choices"][-1]["prompt_logprobs"]) == 200
        assert server.process.wait(PATIENCE) == 0


def test_a_signal_while_loading_exits_cleanly(qwen, tmp_path):
    (tmp_path / "loading").touch()
    with faulty(qwen, tmp_path) as (server, _):
        assert (server.stop(), "Traceback" in server.log) == (0, False)


def test_stalled_clients_lose_their_places_and_nan_fails_alone(long_qwen, tmp_path):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][299] = float("nan")

    model = long_qwen.edited(tmp_path / "model", tensors=poison)
    with Server(model.folder, "--max-num-batched-tokens=1", "--client-timeout=1") as server:
        with socket.create_connection(("127.0.0.1", server.ready().port), PATIENCE) as connection:
            connection.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\n{")
            assert connection.recv(100).startswith(b"HTTP/1.1 408")
        for sent in (b"", b"GET /hea"):
            with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection:
                connection.sendall(sent)
                assert connection.recv(100) == b""
        narrow = grpc.insecure_channel(server.target, [("grpc.http2.bdp_probe", 0)])
        request = vllm_request(stream=True, logprobs=20, max_tokens=8000, n=20).SerializeToString()
        unread = narrow.unary_stream("/vllm.grpc.engine.VllmEngine/Generate")(request)
        wait_for(lambda: server.metric("request_success_total", finished_reason="abort") and not open_calls(server))
        with pytest.raises(grpc.RpcError, match="neither sent nor read"):
            list(unread)

        non_finite = server.http.post("/v1/completions", json=dict(prompt=[299]))
        assert (non_finite.status_code, "finite" in non_finite.json()["error"]["message"]) == (500, True)
        assert (health(server), tokens_over_http(server)) == ((200, True, True), long_qwen.greedy(TOKENS, 8))


def test_tls_with_client_certificates_and_a_key_from_the_environment(qwen, tmp_path):
    authority = trustme.CA()
    server_cert, clients = authority.issue_cert("127.0.0.1"), authority.issue_cert("client.test")
    files = {
        "certfile": server_cert.cert_chain_pems[0],
        "keyfile": server_cert.private_key_pem,
        "ca-certs": authority.cert_pem,
    }
    for name, content in files.items():
        content.write_to_path(tmp_path / name)
    flags = [*(f"--ssl-{name}={tmp_path / name}" for name in files), '--allowed-origins=["https://app.test"]']
    with Server(qwen.folder, "--max-num-batched-tokens=1", *flags, VLLM_API_KEY=KEY) as server:
        url, context = f"{server.ready().url}/v1/models", ssl.create_default_context(cafile=tmp_path / "ca-certs")
        for refused in (url, url.replace("https", "http")):
            with pytest.raises(httpx.TransportError):
                httpx.get(refused, verify=context)
        clients.configure_cert(context)
        assert httpx.get(url, verify=context).status_code == 401
        for origin, allowed in (("https://app.test", True), ("https://other.test", False)):
            reply = httpx.get(url, verify=context, headers=[*METADATA, ("origin", origin)])
            assert (reply.status_code, "access-control-allow-origin" in reply.headers) == (200, allowed)

        pems = [blob.bytes() for blob in (authority.cert_pem, clients.private_key_pem, clients.cert_chain_pems[0])]
        for refused in (None, grpc.ssl_channel_credentials(pems[0])):
            with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
                Client(server.target, api_key=KEY, credentials=refused).model_info()
        assert Client(server.target, api_key=KEY, credentials=grpc.ssl_channel_credentials(*pems)).tokenize("a")

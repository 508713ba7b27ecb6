"""Tests each limit in docs/serving.md and docs/images.md, at its value and one past it, with capped memory.

The values are copied from the manual, so that changing one in the code fails a test. The limits on time and on the
queue are tested in test_lifecycle.py, test_fairness.py and test_structured.py.
"""

import base64
import http.server
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import pytest
import tiny
from heavy_clients import SMALL, empty_messages, head, request, send, status_of
from PIL import Image
from servers import PATIENCE, Server, vllm_request
from smg_grpc_proto.generated.vllm_engine_pb2 import AbortRequest

from tpu_serve.v1 import inference_pb2 as pb

pytestmark = pytest.mark.slow

CONTEXT, BODY_BYTES, PLACES = 2**15 + 2, 2**24, 1024
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
USER = dict(role="user", content="a")


def running(model, *flags):
    with Server(model.folder, *flags) as server:
        yield server.ready()
        server.wait_until_idle()
        assert (server.stop(), "Traceback" in server.log) == (0, False), server.log


@pytest.fixture(autouse=True)
def capped(request):
    """Gives each test a fresh 1 GiB, however much memory the allocator has kept from earlier tests."""
    request.getfixturevalue("vision_server" if "vision_server" in request.fixturenames else "server").cap_memory()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server whose vocabulary fits the largest logit_bias, and whose template omits empty messages."""
    model = tiny.write(
        tmp_path_factory.mktemp("limits"), max_position_embeddings=CONTEXT, vocab_size=2**16 + 1, **SMALL
    )
    flags = ["--chat-template={% for m in messages %}{{ m.content }}{% endfor %}", "--max-num-seqs=16"]
    yield from running(model, *flags, f"--max-num-queued-reqs={PLACES}", "--kv-cache-memory-bytes=32M")


def body(**fields):
    return json.dumps(dict(prompt="a", max_tokens=1) | fields, separators=(",", ":"))


def chat(**fields):
    return json.dumps(dict(messages=[USER], max_tokens=1) | fields)


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def with_logprobs(count):
    """Returns a body that could produce `count` log-probabilities, up to 2^15 per prompt, but stops at once."""
    full, rest = divmod(count, 2**15)
    prompts = [[1, 1]] * full + [[1] * (CONTEXT - rest)] * bool(rest)
    return body(prompt=prompts, max_tokens=2**15, logprobs=0, logit_bias={tiny.END: 100})


def with_prompt_tokens(count):
    """Returns a body with at least `count` prompt tokens times n. One more token in a prompt adds n of them."""
    return body(prompt=[[1] * 2**15] * 7 + [[1] * (-(-count // 128) - 7 * 2**15)], n=128, echo=True, max_tokens=0)


OVER_HTTP = {  # the limit, a request of a given size, and what its refusal says
    "body": (BODY_BYTES, COMPLETIONS, lambda size: body().ljust(size), "over the limit"),
    "nesting": (64, COMPLETIONS, lambda size: body(metadata=nested(size - 1)), "nested"),
    "commas": (2**21, COMPLETIONS, lambda size: body(metadata=[0.5] * (size - 1)), "commas"),
    "brackets": (2**19, COMPLETIONS, lambda size: body(metadata=[{}] * (size - 2)), "brackets"),
    "prompt": (CONTEXT - 1, COMPLETIONS, lambda size: body(prompt=[1] * size), "too long"),
    "prompt tokens": (2**25, COMPLETIONS, with_prompt_tokens, "prompt tokens times n"),
    "log-probabilities": (2**23, COMPLETIONS, with_logprobs, "log-probabilities"),
    "n": (128, COMPLETIONS, lambda size: body(n=size), "n is"),
    "sequences": (1024, COMPLETIONS, lambda size: body(prompt=["a"] * size), "prompts times n"),
    "messages": (16384, CHAT, lambda size: chat(messages=[USER] + [USER | dict(content="")] * (size - 1)), "messages"),
    "tools": (
        1024,
        CHAT,
        lambda size: chat(tools=[dict(function=dict(name=f"f{i}")) for i in range(size)], tool_choice="required"),
        "tools",
    ),
    "stop strings": (64, COMPLETIONS, lambda size: body(stop=["z" * 1024] * size), "entries in stop"),
    "stop length": (1024, COMPLETIONS, lambda size: body(stop="z" * size), "stop string"),
    "stop tokens": (1024, COMPLETIONS, lambda size: body(stop_token_ids=list(range(size))), "stop_token_ids"),
    "biases": (2**16, COMPLETIONS, lambda size: body(logit_bias=dict.fromkeys(range(size), 1)), "logit_bias"),
    "top log-probabilities": (20, COMPLETIONS, lambda size: body(logprobs=size), "logprobs"),
    "grammar": (2**20, COMPLETIONS, lambda size: body(guided_grammar='start: "a"'.ljust(size)), "grammar"),
    "grammar times prompts": (
        2**19,
        COMPLETIONS,
        lambda size: body(prompt=["a", "b"], guided_grammar='start: "a"'.ljust(size)),
        "grammar",
    ),
    "choices": (  # each takes 8 characters of JSON, and the list one more
        2**20,
        COMPLETIONS,
        lambda size: body(guided_choice=[f"{i:05x}" for i in range(2**17 - 1)] + ["z" * (size - 2**20 + 4)], n=128),
        "grammar",
    ),
    "tokenize": (2**20, "/tokenize", lambda size: json.dumps(dict(prompt="a" * size)), "too long"),
    "truncate": (2**20, COMPLETIONS, lambda size: body(prompt="a" * size, truncate_prompt_tokens=5), "too long"),
    "detokenize": (2**20, "/detokenize", lambda size: json.dumps(dict(tokens=[1] * size)), "number of tokens"),
}


@pytest.mark.parametrize("name", OVER_HTTP)
def test_over_http(server, name):
    limit, path, of_size, named = OVER_HTTP[name]
    within, past = (server.http.post(path, content=of_size(size)) for size in (limit, limit + 1))
    assert within.status_code == 200, within.text
    assert (past.status_code, named in past.text) == (413 if name == "body" else 400, True), past.text


@pytest.mark.parametrize(("size", "status"), [(2**16, 200), (2**16 + 1, 400)])
def test_http_headers(server, size, status):
    start = b"GET /health HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\nx: "
    with send(server, start.ljust(size - 4, b"a") + b"\r\n\r\n") as connection:
        assert connection.recv(12) == b"HTTP/1.1 %d" % status


def test_a_body_may_follow_its_headers_in_one_packet(server):
    assert status_of(send(server, head(2**17) + body().ljust(2**17).encode())) == 200


ONE_TOKEN = dict(sampling=dict(max_tokens=1))


def of_bytes(size):
    overhead = pb.GenerateRequest(prompt="a", cache_salt="s" * 2**23, **ONE_TOKEN).ByteSize() - 2**23
    return pb.GenerateRequest(prompt="a", cache_salt="s" * (size - overhead), **ONE_TOKEN).SerializeToString()


def of_fields(count):
    """Returns a message with `count` fields, padded with one that a later version of the protocol might have."""
    return pb.GenerateRequest(prompt="a", **ONE_TOKEN).SerializeToString() + b"\x78\x01" * (count - 3)


def conversation(messages=1, tools=0):
    fields = dict(messages=[USER] + [dict(role="tool")] * (messages - 1), tool_mode=pb.TOOL_MODE_NONE)
    fields["tools"] = [dict(name=f"f{i}") for i in range(tools)]
    return pb.ChatRequest(conversation=fields, **ONE_TOKEN).SerializeToString()


def of_integers(count):
    """Returns a message with `count` integers: 2^20 in the prompt, and the rest in a copy that the prompt replaces."""
    replaced = vllm_request([1] * (count - 2**20)).SerializeToString() + vllm_request("a").SerializeToString()
    return replaced + vllm_request([1] * 2**20, max_tokens=1, truncate_prompt_tokens=5).SerializeToString()


NATIVE, VLLM = "/tpuserve.v1.Inference/", "/vllm.grpc.engine.VllmEngine/"
OVER_GRPC = {
    "message": (BODY_BYTES, f"{NATIVE}Generate", of_bytes, "larger than max"),
    "fields": (2**19, f"{NATIVE}Generate", of_fields, "number of fields"),
    "integers": (2**21, f"{VLLM}Generate", of_integers, "number of integers"),
    "messages": (16384, f"{NATIVE}Chat", lambda size: conversation(messages=size), "number of messages"),
    "tools": (1024, f"{NATIVE}Chat", lambda size: conversation(tools=size), "number of tools"),
    "abort": (
        2**20,
        f"{VLLM}Abort",
        lambda size: AbortRequest(request_ids=["a" * (size - 4)]).SerializeToString(),
        "bytes",
    ),
    "tokenize": (
        2**20,
        f"{NATIVE}Tokenize",
        lambda size: pb.TokenizeRequest(prompt="a" * size).SerializeToString(),
        "long",
    ),
}


def call(server, path, data):
    return list(server.channel.unary_stream(path)(data, timeout=PATIENCE))


@pytest.mark.parametrize("name", OVER_GRPC)
def test_over_grpc(server, name):
    limit, path, of_size, named = OVER_GRPC[name]
    assert call(server, path, of_size(limit))
    with pytest.raises(grpc.RpcError, match=named) as caught:
        call(server, path, of_size(limit + 1))
    assert caught.value.code().name == ("RESOURCE_EXHAUSTED" if name == "message" else "INVALID_ARGUMENT")


@pytest.mark.parametrize("count", [2_000_000, 8_000_000])
def test_millions_of_empty_messages_are_refused_before_they_are_parsed(server, count):
    with pytest.raises(grpc.RpcError, match="number of fields"):
        call(server, f"{NATIVE}Chat", empty_messages(count))


def test_many_large_requests_at_once_stay_within_the_cap(server):
    """Each request takes 80 MB once it is parsed."""
    data = request(prompt=[999] * 2_000_000)
    assert set(map(status_of, [send(server, data) for _ in range(24)])) == {400}
    data = vllm_request([999] * 2_000_000).SerializeToString()
    calls = [server.channel.unary_stream(f"{VLLM}Generate")(data) for _ in range(24)]
    assert {each.code() for each in calls} == {grpc.StatusCode.INVALID_ARGUMENT}


def test_abandoned_requests_do_not_pile_up_behind_busy_workers(server):
    data = request("/tokenize", prompt="tide " * 3_200_000)
    busy = [send(server, data) for _ in range(6)]
    for _ in range(100):
        send(server, data).close()
    assert set(map(status_of, busy)) == {400}


@pytest.mark.parametrize("ending", [b"\x80", b"\x0b", b"\x12\x05a", b"\xff" * 11])
def test_a_large_message_that_is_malformed_is_a_client_error(server, ending):
    with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
        call(server, f"{NATIVE}Generate", of_fields(2**16) + ending)


@pytest.fixture(scope="module")
def vision_server(tmp_path_factory):
    model = tiny.write(tmp_path_factory.mktemp("vision_server"), "qwen3_vl_moe")
    flags = ['--mm-processor-kwargs={"max_pixels": 4096}', "--allowed-media-domains", "127.0.0.1"]
    yield from running(model, "--max-num-batched-tokens=16", "--max-num-seqs=1", *flags)


def png(width, height, mode="1"):
    Image.new(mode, (width, height)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


@pytest.fixture(scope="module")
def site():
    """A web server on loopback that serves an image padded to the number of bytes in the path."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(png(16, 16).ljust(int(self.path[1:]), b"\0"))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever).start()
        yield f"http://127.0.0.1:{host.server_port}"
        host.shutdown()


IMAGES = {
    "count": (64, lambda size, _: [data_url(png(16, 16))] * size, "limit_mm_per_prompt"),
    "pixels": (2**13, lambda size, _: [data_url(png(2**13, size, "LA"))], "over the limit"),
    "shape": (200, lambda size, _: [data_url(png(size, 1))], "200 times"),
    "fetched bytes": (2**25, lambda size, site: [f"{site}/{size}"], "gave over"),
}


def ask_about(server, urls):
    parts = [dict(type="image_url", image_url=dict(url=url)) for url in urls]
    return server.http.post(CHAT, content=chat(messages=[dict(role="user", content=parts)]))


@pytest.mark.parametrize("name", IMAGES)
def test_of_images(vision_server, site, name):
    limit, urls, named = IMAGES[name]
    within, past = (ask_about(vision_server, urls(size, site)) for size in (limit, limit + 1))
    assert within.status_code == 200, within.text
    assert (past.status_code, named in past.text) == (400, True), past.text


def test_several_of_the_largest_images_at_once_stay_within_the_cap(vision_server):
    with ThreadPoolExecutor(4) as threads:
        replies = threads.map(partial(ask_about, vision_server), [[data_url(png(2**13, 2**13, "RGB"))]] * 4)
        assert [reply.status_code for reply in replies] == [200] * 4

"""Tests that a real server either answers a generated request or refuses it with a client error."""

import json

import grpc
import pytest
import schemathesis
from fuzzing import fuzz
from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor as Field
from grpc import StatusCode
from hypothesis import given
from hypothesis import strategies as st
from schemathesis import GenerationMode
from servers import PATIENCE, Server
from smg_grpc_proto.generated import vllm_engine_pb2
from tiny import random_prompt

from tpu_serve import SamplingParams
from tpu_serve.serving import limits
from tpu_serve.serving.call import Chat
from tpu_serve.serving.http import requests
from tpu_serve.v1 import inference_pb2

pytestmark = pytest.mark.slow

TEXTS = ["", "a", "tiny", "user", "assistant", "<think>", "</think>", "<|end|>", "潮\x00", "{{ x }}", "(", "[a-c]+"]
TEXTS += ["{}", '{"type": "object"}', '{"$ref": "#"}', '{"messages": 1}', 'start: "a"', "data:image/png;base64,AAAA"]


@pytest.fixture(scope="module")
def capped(qwen):
    """A server whose memory is capped at a fixed amount above what it uses when it becomes ready."""
    flags = ["--served-model-name=tiny", "--tool-call-parser=glm45", "--reasoning-parser=qwen3", "--max-model-len=96"]
    with Server(qwen.folder, *flags, "--max-num-batched-tokens=16", "--max-num-queued-reqs=32") as server:
        yield server.ready().cap_memory()
        server.wait_until_idle()
        (answer,) = server.client.generate(random_prompt(9), temperature=0, max_tokens=8, ignore_eos=True).choices
        assert answer.token_ids == qwen.greedy(random_prompt(9), 8)
        assert (server.stop(), "Traceback" in server.log) == (0, False), server.log


def described_api():
    """Returns an OpenAPI schema built from the request models.

    Free-form values are narrowed, because otherwise few generated requests would pass validation.
    """

    def fields(*models):
        return {name: field for model in models for name, field in model.model_json_schema()["properties"].items()}

    def record(*required, **properties):
        return dict(type="object", properties=properties, required=list(required), additionalProperties=False)

    def some(item, least=1):
        return dict(type="array", items=item, minItems=least, maxItems=3)

    text, tokens = (
        dict(anyOf=[dict(enum=TEXTS), dict(type="string")]),
        some(dict(type="integer", minimum=0, maximum=300)),
    )
    function = record("name", name=dict(enum=["f", 'g"']), parameters={}, arguments=text)
    tool = record("function", type=dict(enum=["function"]), id=text, function=function)
    part = record("type", type=dict(enum=["text", "image_url"]), text=text)
    roles, content = dict(enum=["system", "user", "assistant", "tool"]), dict(anyOf=[text, some(part)])
    chat = fields(Chat) | dict(
        messages=some(record("role", "content", role=roles, content=content, tool_calls=some(tool))),
        tools=some(tool),
        tool_choice=dict(anyOf=[dict(enum=["none", "auto", "required"]), tool]),
    )
    del chat["tool_name"]
    common = fields(requests.ReplyOptions, SamplingParams) | dict(
        model=dict(enum=["tiny"]),
        structured_outputs=dict(anyOf=[record(kind, **{kind: text}) for kind in ("json", "regex", "grammar")]),
        stream_options=record(**fields(requests.StreamOptions)),
        truncate_prompt_tokens=dict(type="integer"),
        cache_salt=text,
    )
    logprobs = dict(logprobs=dict(type="boolean"), top_logprobs=dict(type="integer", minimum=0, maximum=20))
    few = dict(maxProperties=5)
    bodies = {
        "/v1/completions": record("prompt", prompt=dict(anyOf=[text, tokens, some(text), some(tokens)]), **common)
        | few,
        "/v1/chat/completions": record("messages", **common | chat | logprobs) | few,
        "/tokenize": dict(
            anyOf=[record("prompt", prompt=text, return_token_strs={}), record("messages", **chat) | few]
        ),
        "/detokenize": record("tokens", tokens=tokens),
    }
    paths = {
        path: dict(post=dict(requestBody=dict(required=True, content={"application/json": dict(schema=body)})))
        for path, body in bodies.items()
    }
    return schemathesis.openapi.from_dict(dict(openapi="3.1.0", info=dict(title="tpu-serve", version="1"), paths=paths))


@pytest.mark.parametrize("mode", list(GenerationMode))
@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"])
def test_any_http_request(capped, path, mode):
    statuses = set()

    @fuzz(100)
    @given(described_api()[path]["POST"].as_strategy(generation_mode=mode))
    def send(case):
        reply = case.call(base_url=capped.url, timeout=PATIENCE)
        statuses.add(reply.status_code)
        assert reply.status_code in (200, 400, 404), reply.text
        events = [line[6:] for line in reply.text.split("\n") if line.startswith("data: {")] or [reply.text]
        for error in filter(None, (json.loads(event).get("error") for event in events)):
            assert error["code"] < 500 and error["message"]

    send()
    assert (200 if mode is GenerationMode.POSITIVE else 400) in statuses


def messages_of(descriptor, depth=0):
    """Returns a strategy for messages that set a few arbitrary fields, and usually the required ones too."""

    def single(field):
        if field.message_type:
            return messages_of(field.message_type, depth + 1)
        edges = {
            Field.CPPTYPE_UINT32: [2**32 - 1],
            Field.CPPTYPE_INT32: [-1, -(2**31)],
            Field.CPPTYPE_INT64: [-(2**63)],
        }
        return {
            Field.CPPTYPE_BOOL: st.booleans(),
            Field.CPPTYPE_STRING: st.binary() if field.type == Field.TYPE_BYTES else st.sampled_from(TEXTS) | st.text(),
            Field.CPPTYPE_DOUBLE: st.floats(0, 1) | st.floats(),
            Field.CPPTYPE_FLOAT: st.floats(0, 1, width=32) | st.floats(width=32),
        }.get(field.cpp_type, st.sampled_from([0, 1, 2, 3, 20, 299, 300, 2**31 - 1, *edges.get(field.cpp_type, ())]))

    def value(field):
        if field.message_type and field.message_type.GetOptions().map_entry:
            return st.dictionaries(*map(single, field.message_type.fields), max_size=2)
        return st.lists(single(field), min_size=1, max_size=2) if field.is_repeated else single(field)

    def build(names):
        values = st.fixed_dictionaries({name: value(descriptor.fields_by_name[name]) for name in names})
        return values.map(lambda given: message_factory.GetMessageClass(descriptor)(**given))

    names = list(descriptor.fields_by_name) if depth < 5 else []
    required_names = [
        name for name in names if name in ("prompt", "text", "conversation", "messages", "role", "content")
    ][:2]
    chosen = st.lists(st.sampled_from(names), max_size=3) if names else st.just([])
    return (chosen.map(required_names.__add__) | chosen).flatmap(build)


METHODS = {
    f"/{service.full_name}/{method.name}": method
    for module in (inference_pb2, vllm_engine_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
    if method.name.startswith(("Generate", "Chat", "Tokenize", "Detokenize", "Abort"))
}


@pytest.mark.parametrize("path", METHODS)
def test_any_rpc(capped, path):
    codes = set()

    @fuzz(150)
    @given(messages_of(METHODS[path].input_type), st.just(b"") | st.just(b"") | st.binary(max_size=4))
    def send(message, trailing_bytes):
        call = capped.channel.unary_stream(path)(message.SerializeToString() + trailing_bytes, timeout=PATIENCE)
        try:
            list(call)
        except grpc.RpcError:
            assert call.code() in (StatusCode.INVALID_ARGUMENT, StatusCode.NOT_FOUND), call.details()
        codes.add(call.code())

    send()
    assert StatusCode.OK in codes


USER = dict(role="user", content="a")
OVERSIZED = {
    "body": lambda: dict(prompt="a" * 2**24),
    "text": lambda: dict(prompt="a" * 15 * 10**6),
    "text to truncate": lambda: dict(prompt="a " * 7 * 10**6, truncate_prompt_tokens=5),
    "token ids": lambda: dict(prompt=[1] * limits.COMMAS),
    "containers": lambda: dict(prompt=[[]] * (limits.BRACKETS + 1)),
    "nesting": lambda: '{"prompt": ' + "[" * 10**5 + "]" * 10**5 + "}",
    "digits": lambda: '{"prompt": "a", "seed": ' + "9" * 10**7 + "}",
    "prompts": lambda: dict(prompt=["a"] * 10**6),
    "completions": lambda: dict(prompt="a", n=10**9),
    "stop strings": lambda: dict(prompt="a", stop=["a"] * 10**6),
    "biases": lambda: dict(prompt="a", logit_bias=dict.fromkeys(range(10**6), 1)),
    "choices": lambda: dict(prompt="a", guided_choice=list(map(str, range(10**6)))),
    "repeats": lambda: dict(prompt="a", guided_grammar='start: "a"{1000000000}{1000000000}'),
    "array items": lambda: dict(prompt="a", guided_json=dict(type="array", minItems=10**9, uniqueItems=True)),
    "messages": lambda: dict(messages=[USER] * 10**5),
    "tools": lambda: dict(messages=[USER], tools=[dict(function=dict(name="f"))] * 10**5),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_what_is_past_a_limit_is_refused_within_the_cap(capped, name):
    body = OVERSIZED[name]()
    path = "/v1/chat/completions" if name in ("messages", "tools") else "/v1/completions"
    reply = capped.http.post(path, content=body if isinstance(body, str) else json.dumps(body))
    assert reply.status_code == (413 if name == "body" else 400), reply.text

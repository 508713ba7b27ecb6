"""Tests a real server's gRPC services: the native one through `Client`, and vLLM's through the gateways' stubs."""

import json

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from servers import METADATA, PROMPT, vllm_request
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm
from tiny import END, random_prompt

from tpu_serve import Client, RequestError, SamplingParams
from tpu_serve.v1 import inference_pb2 as pb

TOKENS = random_prompt(19, 5)
GREEDY = dict(temperature=0, max_tokens=8, ignore_eos=True)


def failure(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code(), caught.value.details()


def generate(server, request):
    return list(server.vllm.Generate(request, metadata=METADATA))


def test_generate_matches_transformers(server, qwen):
    reply = server.client.generate(TOKENS, **GREEDY, logprobs=2, prompt_logprobs=0, cache_salt="own")
    (choice,) = reply.choices
    assert (choice.token_ids, choice.finish_reason) == (qwen.greedy(TOKENS, 8), pb.FINISH_REASON_LENGTH)
    assert reply.usage == pb.Usage(prompt_tokens=19, completion_tokens=8, cached_tokens=0)
    tokens, (first, *scored) = [*TOKENS, *choice.token_ids], [*reply.prompt_logprobs, *choice.logprobs]
    expected = qwen.logprobs(tokens)[:-1]
    assert first == pb.Position(token=pb.Logprob(token_id=TOKENS[0]))
    np.testing.assert_allclose([each.token.logprob for each in scored], expected[range(26), tokens[1:]], atol=1e-4)
    assert [[top.token_id for top in each.top] for each in choice.logprobs] == (-expected[-8:]).argsort()[
        :, :2
    ].tolist()

    scoring = server.client.generate(TOKENS, max_tokens=0, prompt_logprobs=0)
    assert (len(scoring.prompt_logprobs), scoring.choices[0].token_ids) == (19, [])


def test_the_proto_has_every_sampling_parameter_and_only_optional_scalars():
    assert set(pb.SamplingParams.DESCRIPTOR.fields_by_name) == set(SamplingParams.model_fields)
    fields = [field for message in pb.DESCRIPTOR.message_types_by_name.values() for field in message.fields]
    assert fields
    assert [field.full_name for field in fields if not (field.has_presence or field.is_repeated)] == []


def test_chat_streamed_or_not_matches_the_python_api(server, llm):
    messages, variables = [{"role": "user", "content": PROMPT}], dict(chat_template_kwargs=dict(greeting="Hi"))
    sampling = dict(n=3, seed=2, temperature=5, max_tokens=60, stop="潮é", structured_outputs=dict(regex="[é潮]{15}"))
    (expected,) = llm.chat(messages, SamplingParams(**sampling), use_tqdm=False, **variables)
    unstreamed = server.client.chat(messages, **sampling, **variables)
    stream = list(server.client.chat_stream(messages, **sampling, **variables))
    assert stream[-1].usage.completion_tokens == unstreamed.usage.completion_tokens
    for choice, output in zip(unstreamed.choices, expected.outputs, strict=True):
        pieces = [piece for reply in stream for piece in reply.choices if piece.index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text == output.text
        assert pieces[-1].stop_string == choice.stop_string == output.stop_reason


def test_tools(server):
    tools = [dict(name="time"), dict(name="tide", parameters=dict(enum=[{"port": "Oslo"}]))]
    reply = server.client.chat([dict(role="user", content=PROMPT)], tools=tools, tool_name="tide")
    (call,) = reply.choices[0].tool_calls
    assert (call.name, json.loads(call.arguments)) == ("tide", {"port": "Oslo"})


def test_tokenize_and_model_info(server, llm):
    tokens = server.client.tokenize("é<|end|>")
    assert (tokens, server.client.detokenize(tokens)) == (llm.get_tokenizer().encode("é<|end|>"), "é<|end|>")
    info = server.client.model_info()
    assert (info.served_model_names, info.max_model_len, info.eos_token_ids) == (["tiny", "alias"], 8192, [END])


@pytest.mark.parametrize(
    ("prompt", "fields", "code", "named"),
    [
        ("", {}, StatusCode.INVALID_ARGUMENT, "empty"),
        ([300], {}, StatusCode.INVALID_ARGUMENT, "out of range"),
        ("a", dict(top_p=0), StatusCode.INVALID_ARGUMENT, "top_p"),
        ("a", dict(temperature=float("nan")), StatusCode.INVALID_ARGUMENT, "temperature"),
        ("a", dict(n=129), StatusCode.INVALID_ARGUMENT, "limit"),
        ("a", dict(structured_outputs=dict(json="{")), StatusCode.INVALID_ARGUMENT, "JSON"),
        ("a", dict(structured_outputs=dict(regex="潮(" * 9000)), StatusCode.INVALID_ARGUMENT, "regex"),
        ("a", dict(cache_salt="a" * 2**21), StatusCode.RESOURCE_EXHAUSTED, "2097152"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_its_code(server, prompt, fields, code, named):
    for call in (server.client.generate, lambda *a, **k: list(server.client.generate_stream(*a, **k))):
        got, details = failure(lambda call=call: call(prompt, **fields))
        assert (got, named in details) == (code, True), details


def test_the_client_names_an_unknown_field(server):
    with pytest.raises(RequestError, match="temprature"):
        server.client.generate("a", temprature=0)


@pytest.mark.parametrize("stream", [False, True])
def test_vllm_generate(server, qwen, stream):
    """The request leaves top_p, repetition_penalty and top_k unset, so they arrive as zero."""
    replies = generate(server, vllm_request(TOKENS, stream=stream, n=2, logprobs=2, prompt_logprobs=1))
    expected = qwen.greedy(TOKENS, 8)
    logprobs = qwen.logprobs(TOKENS + expected)[range(26), TOKENS[1:] + expected]
    for index in range(2):
        chunks = [reply.chunk for reply in replies if reply.HasField("chunk") and reply.chunk.index == index]
        (end,) = [reply.complete for reply in replies if reply.HasField("complete") and reply.complete.index == index]
        assert (end.output_ids, end.finish_reason, end.prompt_tokens, end.completion_tokens) == (
            expected,
            "length",
            19,
            8,
        )
        first, *scored = end.input_logprobs.token_logprobs
        assert not first.HasField("value") and len(end.output_logprobs.top_logprobs[0].values) == 2
        got = [*(each.value for each in scored), *end.output_logprobs.token_logprobs]
        np.testing.assert_allclose(got, logprobs, atol=1e-4)
        assert [token for chunk in chunks for token in chunk.token_ids] == (expected if stream else [])
        assert sum(chunk.HasField("input_logprobs") for chunk in chunks) == stream


def test_vllm_stops_and_constraints(server, qwen):
    expected = qwen.greedy(TOKENS, 3)
    (reply,) = generate(server, vllm_request(TOKENS, stop_token_ids=[expected[2]], json_object=False))
    assert (reply.complete.finish_reason, reply.complete.matched_token_id) == ("stop", expected[2])
    for constraint in (dict(choice=dict(choices=["12"])), dict(regex="12"), dict(json_schema='{"const": 12}')):
        (reply,) = generate(server, vllm_request(**constraint))
        assert server.client.detokenize(reply.complete.output_ids) == "12"


@pytest.mark.parametrize(
    "fields",
    [
        dict(kv_transfer_params=dict(remote_host="127.0.0.1", remote_port=1)),
        dict(kv_transfer_params_json="{}"),
        dict(mm_inputs=dict(pixel_values=dict(shm={}))),
        dict(media_refs=dict(items=[dict(url="file:///none")])),
        dict(data_parallel_rank=1),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_vllm_fields_that_name_other_places_are_refused(server, fields):
    code, details = failure(lambda: generate(server, vllm.GenerateRequest(text="a", **fields)))
    assert (code, next(iter(fields)) in details) == (StatusCode.INVALID_ARGUMENT, True)


def test_vllm_abort_ends_only_the_named_request_and_equal_ids_do_not_mix(server, qwen):
    server.wait_until_idle()
    long = vllm_request(stream=True, request_id="same", max_tokens=8000)
    doomed = server.vllm.Generate(long, metadata=METADATA)
    long.request_id = "other"
    spared = server.vllm.Generate(long, metadata=METADATA)
    next(doomed), next(spared)
    (twin,) = generate(server, vllm_request(TOKENS, request_id="same"))
    assert twin.complete.output_ids == qwen.greedy(TOKENS, 8)

    def load():
        return server.vllm.GetLoads(vllm.GetLoadsRequest(), metadata=METADATA).loads[0]

    assert (load().num_running_reqs, load().max_running_requests) == (2, 4) and 0 < load().token_usage < 1
    server.vllm.Abort(vllm.AbortRequest(request_ids=["same", "unknown"]), metadata=METADATA)
    assert list(doomed)[-1].complete.finish_reason == "abort"
    assert server.vllm.GetServerInfo(vllm.GetServerInfoRequest(), metadata=METADATA).active_requests == 1
    spared.cancel()
    server.wait_until_idle()


def test_vllm_model_info(server):
    info = server.vllm.GetModelInfo(vllm.GetModelInfoRequest(), metadata=METADATA)
    assert (info.served_model_name, info.max_context_length, info.vocab_size) == ("tiny", 8192, 300)
    assert (info.is_generation, info.model_type, info.eos_token_ids) == (True, "qwen3_moe", [END])


def test_health_needs_no_key(server):
    health = health_pb2_grpc.HealthStub(server.channel)
    for name in ("", "tpuserve.v1.Inference", "/vllm.grpc.engine.VllmEngine/HealthCheck"):
        assert (
            health.Check(health_pb2.HealthCheckRequest(service=name)).status == health_pb2.HealthCheckResponse.SERVING
        )
    assert server.vllm.HealthCheck(vllm.HealthCheckRequest()).healthy


def test_every_other_rpc_needs_the_key_and_vllms_remaining_ones_are_unimplemented(server):
    def code(method, metadata):
        call = server.channel.unary_stream(f"/{method.containing_service.full_name}/{method.name}")
        return failure(lambda: list(call(b"", metadata=metadata)))[0]

    services = [service for file in (pb, vllm, reflection_pb2) for service in file.DESCRIPTOR.services_by_name.values()]
    guarded = [method for service in services for method in service.methods if method.name != "HealthCheck"]
    wrong = [[], [("authorization", "Bearer wrong")]]
    assert {code(method, metadata) for method in guarded for metadata in wrong} == {StatusCode.UNAUTHENTICATED}
    served = ("Generate", "HealthCheck", "Abort", "GetModelInfo", "GetServerInfo", "GetLoads", "GetTokenizer")
    rest = [method for method in services[1].methods if method.name not in served]
    assert {code(method, METADATA) for method in rest} == {StatusCode.UNIMPLEMENTED}
    with Client(server.target, api_key="other-key") as client:
        assert client.model_info().vocab_size == 300


def test_reflection_describes_the_services(server):
    def ask(**question):
        stub = reflection_pb2_grpc.ServerReflectionStub(server.channel)
        return next(
            stub.ServerReflectionInfo(iter([reflection_pb2.ServerReflectionRequest(**question)]), metadata=METADATA)
        )

    listed = {service.name for service in ask(list_services="").list_services_response.service}
    assert {"tpuserve.v1.Inference", "vllm.grpc.engine.VllmEngine", "grpc.health.v1.Health"} < listed
    pool = DescriptorPool()
    pool.AddSerializedFile(
        ask(file_containing_symbol="tpuserve.v1.Inference").file_descriptor_response.file_descriptor_proto[0]
    )
    assert pool.FindMethodByName("tpuserve.v1.Inference.ChatStream").server_streaming

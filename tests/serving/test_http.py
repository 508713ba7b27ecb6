"""Tests a real server's OpenAI API through the `openai` package, against transformers and the Python API."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import jsonschema
import numpy as np
import openai
import pytest
import transformers
from servers import KEY, PROMPT
from tiny import END, random_prompt

from tpu_serve import SamplingParams

MESSAGES = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": PROMPT}]
IDS = dict(ignore_eos=True, return_token_ids=True)
PLACE = {"enum": ["Oslo", "東京", "</tool_call>"]}
WEATHER = dict(type="object", properties={"city": {"$ref": "#/$defs/p"}}, required=["city"], additionalProperties=False)
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER | {"$defs": {"p": PLACE}}}},
    {"type": "function", "function": {"name": "time"}},
]


@pytest.fixture(scope="module")
def tokenizer(qwen):
    return transformers.AutoTokenizer.from_pretrained(qwen.folder)


def complete(server, **fields):
    return server.openai.completions.create(**dict(model="tiny", prompt=PROMPT, temperature=0) | fields)


def chat(server, **fields):
    defaults = dict(model="tiny", messages=MESSAGES, temperature=0, max_completion_tokens=12)
    return server.openai.chat.completions.create(**defaults | fields)


def test_completions_match_transformers(server, qwen, tokenizer):
    prompts = [random_prompt(21, 1), random_prompt(3, 2)]
    reply = complete(server, prompt=prompts, n=2, model="alias", extra_body=IDS)
    expected = [qwen.greedy(prompt, 16) for prompt in prompts for _ in range(2)]
    assert [(choice.index, choice.token_ids) for choice in reply.choices] == list(enumerate(expected))
    assert [choice.text for choice in reply.choices] == tokenizer.batch_decode(expected, skip_special_tokens=True)
    assert (reply.model, reply.choices[0].finish_reason) == ("alias", "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (24, 64, 88)


def test_chat_matches_transformers(server, qwen, tokenizer):
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, greeting="Hi")["input_ids"]
    body = IDS | dict(chat_template_kwargs=dict(greeting="Hi"))
    (choice,) = chat(server, logprobs=True, top_logprobs=3, extra_body=body).choices
    expected = qwen.greedy(prompt, 12)
    assert (choice.prompt_token_ids, choice.token_ids, choice.message.role) == (prompt, expected, "assistant")
    top = np.sort(qwen.logprobs(prompt + expected)[len(prompt) - 1 : -1])[:, :-4:-1]
    entries = choice.logprobs.content
    np.testing.assert_allclose([[other.logprob for other in entry.top_logprobs] for entry in entries], top, atol=1e-4)
    np.testing.assert_allclose([entry.logprob for entry in entries], top[:, 0], atol=1e-4)
    joined = b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace")
    assert joined.replace("<|end|>", "") == choice.message.content


def test_sampling_fields_reach_the_engine(server, llm):
    standard = dict(temperature=0.8, top_p=0.9, seed=5, n=2, presence_penalty=0.5, frequency_penalty=0.3, max_tokens=20)
    extra = dict(top_k=40, min_p=0.01, repetition_penalty=1.2, min_tokens=4, stop_token_ids=[7])
    reply = complete(server, **standard, logit_bias={"70": 3}, extra_body=extra)
    (expected,) = llm.generate(PROMPT, SamplingParams(**standard, **extra, logit_bias={70: 3}), use_tqdm=False)
    assert [choice.text for choice in reply.choices] == [output.text for output in expected.outputs]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt_as_lm_eval_needs(server, qwen, tokenizer, max_tokens):
    reply = complete(server, echo=True, logprobs=1, max_tokens=max_tokens, extra_body=IDS)
    (choice,) = reply.choices
    tokens = tokenizer.encode(PROMPT) + choice.token_ids
    expected, got = qwen.logprobs(tokens)[:-1], choice.logprobs
    assert (choice.text[: len(PROMPT)], reply.usage.completion_tokens) == (PROMPT, max_tokens)
    assert (got.token_logprobs[0], got.top_logprobs[0], got.text_offset[:3]) == (None, None, [0, 1, 2])
    np.testing.assert_allclose(got.token_logprobs[1:], expected[range(len(expected)), tokens[1:]], atol=1e-4)
    np.testing.assert_allclose([max(top.values()) for top in got.top_logprobs[1:]], expected.max(axis=1), atol=1e-4)


@pytest.mark.parametrize("stop", [None, ["🌊潮", "éé"]])
def test_a_stream_adds_up_to_the_unstreamed_reply(server, stop):
    """Each of these characters spans several tokens."""
    body = dict(structured_outputs=dict(regex="[é潮🌊]{30}"))
    fields = dict(temperature=5, seed=1, n=3, max_tokens=200, logprobs=2, echo=True, stop=stop, extra_body=body)
    unstreamed = complete(server, **fields)
    *chunks, last = complete(server, **fields, stream=True, stream_options=dict(include_usage=True))
    assert (last.choices, last.usage.completion_tokens) == ([], unstreamed.usage.completion_tokens)
    assert len(unstreamed.choices) == 3
    for choice in unstreamed.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert re.fullmatch(f"{PROMPT}[é潮🌊]*", choice.text)
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [offset for piece in pieces for offset in piece.logprobs.text_offset] == choice.logprobs.text_offset
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["stop"]
        assert pieces[-1].stop_reason == choice.stop_reason and choice.stop_reason in (stop or [None])


def test_chat_without_max_tokens_runs_to_its_end(server):
    body = dict(min_tokens=40)
    reply = chat(server, max_completion_tokens=None, logit_bias={END: 100}, extra_body=body)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (41, "stop")


def test_response_format(server):
    schema = TOOLS[0]["function"]["parameters"]
    form = dict(type="json_schema", json_schema=dict(name="place", schema=schema, strict=True))
    choices = chat(server, response_format=form, temperature=1, n=3, max_completion_tokens=400).choices
    assert len(choices) == 3
    for choice in choices:
        jsonschema.validate(json.loads(choice.message.content), schema)
    assert complete(server, extra_body=dict(guided_choice=["ebb", "flow"])).choices[0].text in ("ebb", "flow")


def test_forced_tool_calls_need_no_parser(server):
    fields = dict(tools=TOOLS, temperature=3, seed=0, n=12, max_completion_tokens=2000)
    named = chat(server, **fields, tool_choice=dict(type="function", function=dict(name="weather"))).choices
    assert {(choice.finish_reason, choice.message.content) for choice in named} == {("stop", None)}
    arguments = [json.loads(call.function.arguments) for choice in named for call in choice.message.tool_calls]
    assert len(arguments) == 12 and {each["city"] for each in arguments} == set(PLACE["enum"])

    required = chat(server, **fields, tool_choice="required").choices
    calls = [[call.function for call in choice.message.tool_calls] for choice in required]
    assert {choice.finish_reason for choice in required} == {"tool_calls"} and max(map(len, calls)) > 1
    assert {call.arguments for each in calls for call in each if call.name == "time"} == {"{}"}
    single = chat(server, **fields, tool_choice="required", parallel_tool_calls=False).choices
    assert {len(choice.message.tool_calls) for choice in single} == {1}


def test_a_salt_keeps_prefixes_apart(server):
    def cached(salt):
        reply = complete(server, prompt=random_prompt(40, 77), max_tokens=1, extra_body=dict(cache_salt=salt))
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) for salt in ("a", "b", None, "a", None)] == [0, 0, 0, 32, 32]


def test_truncation_keeps_the_end(server):
    reply = complete(server, prompt=[1, 2, 3, 4, 5], extra_body=IDS | dict(truncate_prompt_tokens=2))
    assert reply.choices[0].prompt_token_ids == [4, 5]


def test_the_small_routes(server, tokenizer):
    assert [(model.id, model.max_model_len) for model in server.openai.models.list()] == [
        ("tiny", 8192),
        ("alias", 8192),
    ]
    assert server.openai.models.retrieve("alias").id == "alias"
    tokens = server.http.post("/tokenize", json=dict(prompt="é<|end|>")).json()["tokens"]
    assert tokens == tokenizer.encode("é<|end|>")
    assert server.http.post("/detokenize", json=dict(tokens=tokens)).json() == {"prompt": "é<|end|>"}
    counted = server.http.post("/tokenize", json=dict(messages=MESSAGES)).json()
    assert counted["tokens"] == tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert re.fullmatch(r"\d+\.\d+\.\d+", server.http.get("/version").json()["version"])


def test_metrics_count_what_was_served(server):
    counts = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 10,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "num_preemptions_total": 0,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "e2e_request_latency_seconds_count": 2,
        "request_queue_time_seconds_count": 2,
    }

    def read():
        ended = server.metric("request_success_total", finished_reason="length")
        return np.array([*(server.metric(name, model_name="tiny") for name in counts), ended])

    server.wait_until_idle()
    before = read()
    for _ in range(2):
        complete(server, prompt=random_prompt(40, 78), max_tokens=5, extra_body=IDS)
    assert (read() - before).tolist() == [*counts.values(), 2]


def test_an_ignored_field_is_logged_once(server):
    for _ in range(2):
        complete(server, user=PROMPT, best_of=1, suffix=None)
        chat(server, tools=TOOLS, tool_choice="none", reasoning_effort="low", max_completion_tokens=2.0)
    for field in ("user", "tools", "reasoning_effort or documents"):
        assert server.log.count(f"{field} is ignored") == 1


def test_offsets_count_characters(server):
    logprobs = complete(server, prompt="é€x", echo=True, logprobs=0, max_tokens=0).choices[0].logprobs
    assert logprobs.text_offset == [0, 0, 1, 1, 1, 2]


def test_a_foreign_page_cannot_post(server):
    assert (
        server.http.post(COMPLETIONS, content=b'{"prompt": "a"}', headers={"origin": "https://a.test"}).status_code
        == 403
    )


def test_headers_are_limited(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nx: " + b"a" * 2**16)
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize("header", [None, "", "Bearer", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", f"Basic {KEY}", KEY])
def test_the_key_guards_all_but_health_and_metrics(server, header):
    client = httpx.Client(base_url=server.url, headers={} if header is None else {"authorization": header})
    paths = ["/v1/chat/completions", "/v1/completions", "/v1/models", "/tokenize", "/detokenize", "/version", "/x"]
    assert {client.request(method, path).status_code for path in paths for method in ("GET", "POST")} == {401}
    assert {client.get(path).status_code for path in ("/health", "/metrics")} == {200}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
AMBIGUOUS = 'start: s "!"\ns: s s | s s s | "a"'  # "!" is token 0
BAD = [
    (COMPLETIONS, b"{", 400, "JSON"),
    (COMPLETIONS, b"[1]", 400, "object"),
    (COMPLETIONS, b'{"prompt": "\xff"}', 400, "JSON"),
    (COMPLETIONS, rb'{"prompt": "\ud800"}', 400, "JSON"),
    (COMPLETIONS, b'{"prompt": "a", "temperature": NaN}', 400, "JSON"),
    (COMPLETIONS, b'{"prompt": "a", "temperature": 1e999}', 400, "temperature"),
    (COMPLETIONS, b"[" * 100_000, 400, "nested"),
    (COMPLETIONS, b" " * (2**21 + 1), 413, "2097152"),
    (COMPLETIONS, dict(prompt=None), 400, "prompt"),
    (COMPLETIONS, dict(prompt=""), 400, "empty"),
    (COMPLETIONS, dict(prompt=[]), 400, "empty"),
    (COMPLETIONS, dict(prompt=["a", [300]]), 400, "prompt 1: the token id 300"),
    (COMPLETIONS, dict(prompt=[1, "a"]), 400, "integers"),
    (COMPLETIONS, dict(prompt=[-1]), 400, "out of range"),
    (COMPLETIONS, dict(prompt="a" * 8192), 400, "8192 tokens"),
    (COMPLETIONS, dict(prompt="a" * 2_000_000), 400, "far more"),
    (COMPLETIONS, dict(prompt=["a"] * 513, n=2), 400, "limit of 1024"),
    (COMPLETIONS, dict(n=129), 400, "limit of 128"),
    (COMPLETIONS, dict(n=100, logprobs=20, max_tokens=8000), 400, "log-probabilities"),
    (COMPLETIONS, dict(logprobs=21), 400, "logprobs"),
    (COMPLETIONS, dict(stop=["a"] * 65), 400, "entries in stop"),
    (COMPLETIONS, dict(stop="a" * 1025), 400, "stop string"),
    (COMPLETIONS, dict(stop_token_ids=[1] * 1025), 400, "stop_token_ids"),
    (COMPLETIONS, b'{"prompt": [%b1]}' % (b"[]," * 2**19), 400, "brackets"),
    (COMPLETIONS, dict(guided_regex="", min_tokens=2), 400, "min_tokens forbids"),
    (COMPLETIONS, dict(guided_grammar='start: "a" x\nx: x "b"'), 400, "cannot be enforced"),
    (COMPLETIONS, dict(guided_grammar=AMBIGUOUS, max_tokens=2000, logit_bias={"0": -100}), 400, "too long to follow"),
    (COMPLETIONS, dict(max_tokens=0), 400, "max_tokens"),
    (COMPLETIONS, dict(stream="yes"), 400, "stream"),
    (COMPLETIONS, dict(stream_options=dict(other=1)), 400, "other"),
    (COMPLETIONS, dict(logit_bias={"300": 1}), 400, "logit_bias"),
    (COMPLETIONS, dict(model="other"), 404, "'tiny'"),
    (COMPLETIONS, dict(temprature=0), 400, "temprature"),
    (COMPLETIONS, dict(best_of=2), 400, "use n"),
    (COMPLETIONS, dict(guided_regex="("), 400, "unclosed group"),
    (COMPLETIONS, dict(guided_regex="a" * (2**20 + 1)), 400, "length of the grammar"),
    (COMPLETIONS, dict(guided_json=dict(type="tide")), 400, "tide"),
    (COMPLETIONS, dict(guided_json=nested(70)), 400, "64 levels"),
    (COMPLETIONS, dict(guided_regex="a", guided_choice=["a"]), 400, "only one"),
    (COMPLETIONS, dict(structured_outputs=dict(regex="a", other=1)), 400, "other"),
    (COMPLETIONS, dict(response_format=dict(type="json_schema")), 400, "schema"),
    (CHAT, dict(messages=[]), 400, "messages"),
    (CHAT, dict(messages=[dict(role="usr", content="a")]), 400, "'usr'"),
    (CHAT, dict(messages=[dict(role="user")]), 400, "content"),
    (CHAT, dict(messages=[dict(role="user", content=[dict(type="image_url")])]), 400, "image_url"),
    (CHAT, dict(messages=[dict(role="assistant", tool_calls=[1])]), 400, "tool_calls"),
    (CHAT, dict(chat_template="{{ 1 }}"), 400, "--chat-template"),
    (CHAT, dict(chat_template_kwargs=dict(chat_template="{{ 1 }}")), 400, "cannot set chat_template"),
    (CHAT, dict(top_logprobs=2), 400, "needs logprobs"),
    (CHAT, dict(tools=TOOLS), 400, "--tool-call-parser"),
    (CHAT, dict(tools=TOOLS * 2, tool_choice="required"), 400, "same name"),
    (CHAT, dict(tool_choice="required"), 400, "no tools"),
    (CHAT, dict(tools=TOOLS, tool_choice=dict(function=dict(name="x"))), 400, "'x'"),
    (CHAT, dict(tools=[dict(type="function")]), 400, "tools.0.function is missing"),
    ("/detokenize", b'{"tokens": [300]}', 400, "out of range"),
    ("/tokenize", b"{}", 400, "prompt"),
    ("/v1/embeddings", b"{}", 404, "no route"),
    ("/v1/models", b"{}", 405, "no route"),
]


def test_each_bad_request_fails_alone(server, qwen):
    def send(case):
        path, body, *_ = case
        if isinstance(body, dict):
            body = json.dumps((dict(messages=MESSAGES) if path == CHAT else dict(prompt=PROMPT)) | body).encode()
        return server.http.post(path, content=body)

    prompt = random_prompt(9, 4)
    with complete(server, prompt=prompt, max_tokens=8000, stream=True, extra_body=IDS) as running:
        with ThreadPoolExecutor(4) as threads:
            replies = list(threads.map(send, BAD))
        tokens = []
        while len(tokens) < 100:
            tokens += next(running).choices[0].token_ids
    best = qwen.logprobs(prompt + tokens[:400]).argmax(axis=1)[len(prompt) - 1 : -1]
    assert tokens[:400] == best.tolist()
    for (_, body, status, named), reply in zip(BAD, replies, strict=True):
        error = reply.json()["error"]
        assert (reply.status_code, error["code"], named in error["message"]) == (status, status, True), (error, named)
        assert error.keys() == {"message", "type", "param", "code"}, body


def test_a_body_of_unknown_length_is_limited_too(server):
    assert server.http.post(COMPLETIONS, content=iter([b" " * 2**16] * 33)).status_code == 413


def test_openai_raises_its_own_errors(server):
    with pytest.raises(openai.BadRequestError, match="top_p"):
        complete(server, top_p=2, stream=True)

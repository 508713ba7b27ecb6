"""Checks structured outputs in the Python API with jsonschema and `re`.

The model has random weights, so its output matches a constraint only if the constraint is enforced.
"""

import json
import re
import shutil
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import tiny
import transformers
from tiny import random_prompt

from tpu_serve import RequestError, SamplingParams, StructuredOutputsParams
from tpu_serve.engine import grammar

SCHEMA = dict(
    type="object",
    properties=dict(
        port=dict(type="string", maxLength=4), heights=dict(type="array", maxItems=2, items={"enum": [1, 2]})
    ),
    required=["port", "heights"],
    additionalProperties=False,
)


def outputs(llm, prompt="a", constraint=None, **params):
    params = dict(n=8, seed=0, max_tokens=500, structured_outputs=StructuredOutputsParams(**constraint)) | params
    completions = llm.generate(prompt, SamplingParams(**params), use_tqdm=False)[0].outputs
    assert len(completions) == params["n"]
    return completions


@pytest.fixture(scope="module")
def sharded_llm(qwen):
    """An LLM whose masks are sharded over two devices, with a KV cache so small that sequences are preempted."""
    return qwen.llm(tensor_parallel_size=2, max_model_len=320, kv_cache_memory_bytes=330_000)


@pytest.mark.parametrize("schema", [SCHEMA, json.dumps(SCHEMA)], ids=type)
def test_json(sharded_llm, schema):
    found = outputs(sharded_llm, constraint=dict(json=schema))
    for output in found:
        jsonschema.validate(json.loads(output.text), SCHEMA)
    assert len({output.text for output in found}) > 1 and {output.finish_reason for output in found} == {"stop"}


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        (dict(regex=r"\d{2}/[é潮🌊]{30}"), "[0-9]{2}/[é潮🌊]{30}"),
        (dict(regex="a+"), "a+"),
        (dict(choice=["ebb", 'a "flow"\n', "🌊", "<|end|>"]), r'ebb|a "flow"\n|🌊|<\|end\|>'),
        (dict(choice=["", "a", "ab"]), "|a|ab"),
        (dict(choice=[f"option {i}" for i in range(5000)]), r"option ([1-9]\d{0,2}|[1-4]\d{3}|0)"),
        (dict(choice=["<|end|>"]), r"<\|end\|>"),
        (dict(grammar='start: "(" start ")" | "x"'), r"\(*x\)*"),
        (dict(grammar='root ::= digit "+" digit\ndigit ::= [0-9]'), r"\d\+\d"),
    ],
)
def test_regex_choice_and_grammar(sharded_llm, constraint, pattern):
    for output in outputs(sharded_llm, constraint=constraint):
        assert re.fullmatch(pattern, output.text) and output.finish_reason == "stop"


def test_a_choice_may_begin_with_another(llm):
    end = dict(logit_bias={tiny.END: 2}, temperature=20, n=64)
    choices = ["", "a", "ab", "b"]
    assert {output.text for output in outputs(llm, constraint=dict(choice=choices), **end)} == set(choices)


@pytest.fixture
def clock(monkeypatch):
    """Fakes the grammar's clock. Each token takes `seconds_per_token`: half for its mask, and half to accept it."""

    def thread_time():
        clock.readings += 1
        return clock.readings * clock.seconds_per_token / 2

    clock = SimpleNamespace(readings=0, thread_time=thread_time, seconds_per_token=0)
    monkeypatch.setattr(grammar, "time", clock)
    return clock


@pytest.mark.parametrize(("seconds", "finish_reason"), [(0.0049, "length"), (0.02, "error")])
def test_a_grammar_may_take_5_ms_per_token(llm, clock, seconds, finish_reason):
    clock.seconds_per_token = seconds
    (output,) = outputs(llm, constraint=dict(regex="a{200}"), n=1)
    assert output.finish_reason == finish_reason


@pytest.mark.parametrize(("seconds", "finish_reason"), [(0.49, "length"), (0.51, "error")])
def test_a_grammar_may_take_half_a_second_in_a_burst(llm, clock, seconds, finish_reason):
    clock.seconds_per_token = seconds  # the first token is accepted, and the second's mask computed
    assert outputs(llm, constraint=dict(regex="aaa"), n=1, max_tokens=2)[0].finish_reason == finish_reason


def test_n_does_not_multiply_the_time_that_a_slow_grammar_takes(llm, clock):
    clock.seconds_per_token = 0.1
    found = outputs(llm, constraint=dict(regex="a{200}"), n=32)
    assert all("too long to follow" in output.stop_reason for output in found)
    assert clock.readings // 2 * 0.05 < 1


def test_the_sequences_of_a_costly_grammar_take_turns_and_are_unchanged(llm, clock):
    params = SamplingParams(n=4, seed=0, max_tokens=6, structured_outputs=dict(regex="[a-z]{200}"))
    expected = [output.text for output in llm.generate("a", params, use_tqdm=False)[0].outputs]
    clock.seconds_per_token = 0.03  # two masks use up a step's time
    steps = [piece.outputs for piece in llm.stream("a", params)]
    assert max(map(len, steps[1:])) == 2
    assert [
        "".join(output.text for step in steps for output in step if output.index == i) for i in range(4)
    ] == expected


def test_json_object(llm):
    closing = llm.get_tokenizer().encode("}")[0]
    assert [
        json.loads(output.text) for output in outputs(llm, constraint=dict(json_object=True), logit_bias={closing: 100})
    ] == [{}] * 8


def test_the_best_allowed_token_wins_and_other_requests_are_unconstrained(qwen, llm):
    prompt, digits = random_prompt(6), llm.get_tokenizer().encode("0123456789")
    greedy = dict(temperature=0, max_tokens=5, logprobs=0, ignore_eos=True)
    params = [SamplingParams(**greedy, structured_outputs=dict(regex="[0-9]{9}")), SamplingParams(**greedy)]
    constrained, free = (result.outputs[0] for result in llm.generate([{"prompt_token_ids": prompt}] * 2, params))
    raw = qwen.logprobs(prompt + constrained.token_ids)[5:-1, digits]
    assert (constrained.token_ids, constrained.finish_reason) == ([digits[i] for i in raw.argmax(axis=1)], "length")
    np.testing.assert_allclose(constrained.cumulative_logprob, raw.max(axis=1).sum(), atol=1e-3)
    assert free.token_ids == qwen.greedy(prompt, 5)


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({}, "exactly one"),
        (dict(regex="a", json_object=True), "exactly one"),
        (dict(choice=[]), "empty"),
        (dict(choice="ab"), "choice"),
        (dict(json="[1]"), "JSON object"),
        (dict(json=dict(type="array", uniqueItems=True)), "uniqueItems"),
        (dict(json={"$ref": "other.json"}), "other.json"),
        (dict(regex=r"[^\s\S]"), "no text matches"),
        (dict(regex="\ud800"), "Unicode"),
        (dict(choice=["\ud800"]), "Unicode"),
        (dict(grammar="a b"), "GBNF"),
        (dict(grammar="start: tide"), "tide"),
    ],
    ids=ascii,
)
def test_an_invalid_constraint_is_refused_by_name(llm, constraint, message):
    with pytest.raises(RequestError, match=message):
        outputs(llm, constraint=constraint)


@pytest.mark.parametrize("tags_are_tokens", [False, True])
def test_a_grammar_starts_after_the_reasoning(qwen, tmp_path, tags_are_tokens):
    folder = shutil.copytree(qwen.folder, tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"] if tags_are_tokens else [], special_tokens=True)
    tokenizer.save_pretrained(folder)
    llm = tiny.Tiny(folder, None).llm(reasoning_parser="qwen3", max_num_batched_tokens=1)

    def texts(prompt, favoured):
        bias = dict.fromkeys(tokenizer.encode(favoured), 3 if tags_are_tokens else 100)
        return [output.text for output in outputs(llm, prompt, dict(regex="[0-9]{3}"), logit_bias=bias, max_tokens=100)]

    assert all(re.fullmatch(r"\d{3}", text) for text in texts("<think>\n\n</think>\n\n", "<think>"))
    assert all(re.fullmatch(r"\d{3}", text) for text in texts("No chat", "<think>"))
    if tags_are_tokens:
        opened = texts("<think>\n", "</think>")
        closed = [text for text in opened if "</think>" in text]
        assert closed and all(re.fullmatch(r"(?s).*</think>\n{0,2}\d{3}", text) for text in closed)
        assert any(text.find("</think>") > 3 for text in opened)
        free = texts("<think> is a tag<|end|>", "<think></think>")  # an earlier turn does not count
        assert {bool(re.match(r"\n?<think>", text)) for text in free if not re.fullmatch(r"\d{3}", text)} == {True}
    else:
        assert all(set(text) <= set("xyz") and len(text) == 100 for text in texts("<think>\n", "xyz"))

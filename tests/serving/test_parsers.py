"""Thoughts and tool calls: the right reading of each format, and the same reading however the text is split."""

import json

import pytest
from fuzzing import fuzz
from hypothesis import given
from hypothesis import strategies as st

from tpu_serve.engine.reasoning import ReasoningState
from tpu_serve.serving.thoughts import ThoughtParser
from tpu_serve.serving.tool_calls import ToolCallParser

TYPES = dict(
    s={"type": "string"},
    n={"type": "number"},
    b={"type": "boolean"},
    o={"type": "object"},
    maybe={"anyOf": [{"type": "string"}, {"type": "null"}]},
    named={"$ref": "#/$defs/digit"},
    loop={"$ref": "#/properties/loop", "enum": 5, "type": [[]]},
)
SCHEMAS = {"f": {"properties": TYPES, "$defs": {"digit": {"enum": ["1", "2"]}}}}


def read(pieces, form="hermes", thought=ReasoningState.NONE, parallel=True):
    thoughts, tools = ThoughtParser(thought), ToolCallParser(form, SCHEMAS, parallel)
    reasoning, text, calls = "", "", []
    for i, piece in enumerate(pieces, 1):
        new_thought, answer = thoughts.push(piece, i == len(pieces))
        new_text, new_calls = tools.push(answer, i == len(pieces))
        reasoning, text, calls = reasoning + new_thought, text + new_text, calls + new_calls
    assert [call.position for call in calls] == list(range(len({call.id for call in calls})))
    return reasoning, text, [(call.name, json.loads(call.arguments)) for call in calls]


def read_every_way(text, *arguments):
    whole = read([text], *arguments)
    for pieces in [[*text, ""], *([text[:i], text[i:]] for i in range(len(text) + 1))]:
        assert read(pieces, *arguments) == whole, pieces
    return whole


@pytest.mark.parametrize(
    ("thought", "text", "want"),
    [
        (ReasoningState.OPTIONAL, "<think>\na < b\n</think>\n\n So </think>", ("\na < b\n", " So </think>")),
        (ReasoningState.OPTIONAL, "\n<think></think>\nYes\n", ("", "Yes\n")),
        (ReasoningState.OPTIONAL, " No <think>a</think>", ("", " No <think>a</think>")),
        (ReasoningState.OPTIONAL, " <thi", ("", " <thi")),
        (ReasoningState.OPEN, "a</think>b", ("a", "b")),
        (ReasoningState.OPEN, "<think>a</think>b", ("a", "b")),
        (ReasoningState.OPEN, "cut short </thi", ("cut short </thi", "")),
        (
            ReasoningState.OPEN,
            '<tool_call>{"name": "f"}</tool_call></think>',
            ('<tool_call>{"name": "f"}</tool_call>', ""),
        ),
        (ReasoningState.NONE, "<think>a</think>b", ("", "<think>a</think>b")),
    ],
)
def test_thoughts(thought, text, want):
    assert read_every_way(text, "hermes", thought) == (*want, [])


def glm(**values):
    pairs = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in values.items())
    return f"<tool_call>f\n{pairs}</tool_call>"


def qwen(**values):
    pairs = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{pairs}</function>\n</tool_call>"


def hermes(**values):
    return f"<tool_call>\n{json.dumps(dict(name='f', arguments=values))}\n</tool_call>"


WRITERS = {"hermes": hermes, "glm45": glm, "qwen3_coder": qwen}


@pytest.mark.parametrize("form", WRITERS)
def test_calls_come_out_and_text_stays(form):
    write, awkward = WRITERS[form], '\n  "潮\\" </tool_call> <b> \\\n'
    text = f"1 < 2.\n\n{write(s=awkward, n=1.5)}\n{write()}\nDone.\n"
    assert read_every_way(text, form) == ("", "1 < 2.\n\n\n\nDone.", [("f", dict(s=awkward, n=1.5)), ("f", {})])
    assert read_every_way(f"\n{write(n=1)}\n{write(n=2)}\n", form, ReasoningState.NONE, False) == (
        "",
        "",
        [("f", dict(n=1))],
    )
    assert read_every_way(hermes(n=1), form) == ("", "", [("f", dict(n=1))])  # as a forced call is written


@pytest.mark.parametrize("form", ["glm45", "qwen3_coder"])
@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("s", "12", "12"),
        ("s", '"a"', '"a"'),
        ("s", "", ""),
        ("n", "12", 12),
        ("n", "twelve", "twelve"),
        ("n", "NaN", "NaN"),
        ("b", "True", True),
        ("b", "false", False),
        ("o", '{"a": [1]}', {"a": [1]}),
        ("maybe", "null", None),
        ("maybe", "12", "12"),
        ("named", "1", "1"),
        ("loop", "5", 5),
        ("undeclared", "[1]", [1]),
    ],
)
def test_values_are_typed_by_the_schema(form, key, text, value):
    ((_, arguments),) = read([WRITERS[form](**{key: text})], form)[2]
    assert json.dumps(arguments) == json.dumps({key: value})


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "a"}}'),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"s\\": \\"a\\"}"}</tool_'),
        ("glm45", "<tool_call>f<arg_key>s</arg_key><arg_value>a</arg_value></tool_call>"),
        ("qwen3_coder", "<tool_call><function=f><parameter=s>a</parameter></function>"),
        ("qwen3_coder", "<tool_call><function=f><parameter=s>\na\n</function></tool_call>"),
    ],
)
def test_what_models_leave_out(form, text):
    assert read_every_way(text, form) == ("", "", [("f", {"s": "a"})])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", ' a <tool_call>{"name": "f", "arguments": {"s": </tool_call> b '),
        ("hermes", '<tool_call>{"name": 1}</tool_call><tool_call>[]</tool_call><tool_'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": 1e999}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "\\ud800"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": ' + "[" * 500),
        ("glm45", "<tool_call>f<arg_key>s</arg_key><arg_value>cut short</arg_value>"),
        ("glm45", "<tool_call>not a call</tool_call>"),
        ("qwen3_coder", "<tool_call><function=f><parameter=s>cut short"),
    ],
    ids=lambda value: value[:60],
)
def test_what_is_no_call_stays_text(form, text):
    assert read_every_way(text, form) == ("", text, [])


PARTS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<arg_value>",
    "</arg_value>",
    "<parameter=s>",
    "</function>",
]
PARTS += [*'<"\\{ \nf潮', *(write(s="a") for write in WRITERS.values()), '{"name": "f"}', "<function=f>"]


@fuzz(1500)
@given(
    st.lists(st.sampled_from(PARTS), max_size=12),
    st.sampled_from(list(WRITERS)),
    st.sampled_from(ReasoningState),
    st.data(),
)
def test_no_split_changes_the_reading_of_any_text(parts, form, thought, data):
    text = "".join(parts)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=12)))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert read(pieces, form, thought) == read([*text, ""], form, thought) == read([text], form, thought)

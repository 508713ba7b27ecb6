"""Tests that reasoning and each tool-call format are parsed correctly, however the text is split into pieces."""

import json

import pytest
from fuzzing import fuzz
from hypothesis import given
from hypothesis import strategies as st

from tpu_serve.engine.reasoning import ReasoningState
from tpu_serve.serving.parsers.reasoning import ReasoningParser
from tpu_serve.serving.parsers.tool_formats import TOOL_FORMATS, ToolFormat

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


def parse(pieces, format_name="hermes", state=ReasoningState.NONE, parallel=True):
    reasoner, tools = ReasoningParser(state), TOOL_FORMATS[format_name].parser(SCHEMAS, parallel)
    reasoning, text, calls = "", "", []
    for i, piece in enumerate(pieces, 1):
        new_reasoning, content = reasoner.push(piece, i == len(pieces))
        new_text, new_calls = tools.push(content, i == len(pieces))
        reasoning, text, calls = reasoning + new_reasoning, text + new_text, calls + new_calls
    assert [call.position for call in calls] == list(range(len({call.id for call in calls})))
    return reasoning, text, [(call.name, json.loads(call.arguments)) for call in calls]


def parse_every_split(text, *arguments):
    """Parses the text unsplit, by character, and cut at each position, and returns the result, which must not vary."""
    unsplit = parse([text], *arguments)
    for pieces in [[*text, ""], *([text[:i], text[i:]] for i in range(len(text) + 1))]:
        assert parse(pieces, *arguments) == unsplit, pieces
    return unsplit


@pytest.mark.parametrize(
    ("state", "text", "expected"),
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
def test_reasoning(state, text, expected):
    assert parse_every_split(text, "hermes", state) == (*expected, [])


def glm(**values):
    pairs = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in values.items())
    return f"<tool_call>f\n{pairs}</tool_call>"


def qwen(**values):
    pairs = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{pairs}</function>\n</tool_call>"


def hermes(**values):
    return f"<tool_call>\n{json.dumps(dict(name='f', arguments=values))}\n</tool_call>"


WRITERS = {"hermes": hermes, "glm45": glm, "qwen3_coder": qwen}


@pytest.mark.parametrize("format_name", WRITERS)
def test_calls_come_out_and_text_stays(format_name):
    write, awkward = WRITERS[format_name], '\n  "潮\\" </tool_call> <b> \\\n'
    text = f"1 < 2.\n\n{write(s=awkward, n=1.5)}\n{write()}\nDone.\n"
    assert parse_every_split(text, format_name) == (
        "",
        "1 < 2.\n\n\n\nDone.",
        [("f", dict(s=awkward, n=1.5)), ("f", {})],
    )
    assert parse_every_split(f"\n{write(n=1)}\n{write(n=2)}\n", format_name, ReasoningState.NONE, False) == (
        "",
        "",
        [("f", dict(n=1))],
    )
    forced = hermes(n=1)  # A forced call is JSON in every format.
    assert parse_every_split(forced, format_name) == ("", "", [("f", dict(n=1))])


@pytest.mark.parametrize("format_name", ["glm45", "qwen3_coder"])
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
def test_values_are_typed_by_the_schema(format_name, key, text, value):
    ((_, arguments),) = parse([WRITERS[format_name](**{key: text})], format_name)[2]
    assert json.dumps(arguments) == json.dumps({key: value})


@pytest.mark.parametrize(
    ("format_name", "text"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "a"}}'),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"s\\": \\"a\\"}"}</tool_'),
        ("glm45", "<tool_call>f<arg_key>s</arg_key><arg_value>a</arg_value></tool_call>"),
        ("qwen3_coder", "<tool_call><function=f><parameter=s>a</parameter></function>"),
        ("qwen3_coder", "<tool_call><function=f><parameter=s>\na\n</function></tool_call>"),
    ],
)
def test_a_call_is_parsed_despite_what_models_often_omit(format_name, text):
    assert parse_every_split(text, format_name) == ("", "", [("f", {"s": "a"})])


@pytest.mark.parametrize(
    ("format_name", "text"),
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
def test_a_malformed_call_stays_in_the_text(format_name, text):
    assert parse_every_split(text, format_name) == ("", text, [])


def test_a_new_syntax_is_one_class(monkeypatch):
    class Brackets(ToolFormat):
        name, open_tag, close_tag = "brackets", "[CALL]", "[/CALL]"
        value_markers = "(?P<toggle>`)"

        def parse_call(self, body, schemas):
            name, value, _ = body.split("`")
            return name, dict(s=value)

    monkeypatch.setitem(TOOL_FORMATS, Brackets.name, Brackets())
    assert parse_every_split("So [CALL]f`[/CALL]`[/CALL]", "brackets") == ("", "So", [("f", dict(s="[/CALL]"))])
    assert parse_every_split('[CALL]\n{"name": "f", "arguments": {}}\n[/CALL]', "brackets") == ("", "", [("f", {})])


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
def test_no_split_changes_how_any_text_is_parsed(parts, format_name, state, data):
    text = "".join(parts)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=12)))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert (
        parse(pieces, format_name, state) == parse([*text, ""], format_name, state) == parse([text], format_name, state)
    )

"""The syntaxes in which models write tool calls, one class each.

To add a syntax, add a subclass of `ToolFormat` to this file. Its `name` becomes a value of `--tool-call-parser`.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from tpu_serve.serving.parsers.tool_calls import ToolCallParser

if TYPE_CHECKING:
    from tpu_serve.engine.text.tokenizer import Tokenizer

Schemas = Mapping[str, Mapping[str, Any]]  # the JSON schema of each tool's parameters, by the tool's name

JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # Chat templates print values this way.


class ToolFormat(ABC):
    """One model syntax for tool calls: its tags, its streaming parser and its grammar."""

    name: str
    open_tag = "<tool_call>"
    close_tag = "</tool_call>"
    inner_tags: tuple[str, ...] = ()
    """The tags within a call that a tokenizer may have as special tokens, and that must stay in the text."""
    value_markers: str
    """A regex for the boundaries of an argument's value, in groups named `enter`, `leave` or `toggle`."""
    needs_close_tag = False
    """Whether a truncated call can look complete, so that only the closing tag proves that it is."""

    @abstractmethod
    def parse_call(self, body: str, schemas: Schemas) -> tuple[str, dict[str, Any]]:
        """Returns the tool's name and arguments from the text between the tags, or raises ValueError."""

    def parser(self, schemas: Schemas, parallel: bool) -> ToolCallParser:
        """Returns a streaming parser for one completion."""
        return ToolCallParser(self, schemas, parallel)

    def grammar(self, schemas: Schemas, tokenizer: "Tokenizer") -> str:
        """Returns Lark rules in which `call` matches one call of any of these tools.

        A format without a grammar of its own is forced to write JSON between its tags, which enforces the schemas.
        """
        return self._json_format.grammar(schemas, tokenizer)

    def format_of(self, body: str) -> "ToolFormat":
        """Returns the format that a call's body is in: this one, or the JSON that the default grammar forces."""
        return self._json_format if body.lstrip().startswith("{") else self

    @cached_property
    def markers(self) -> re.Pattern[str]:
        """Matches the closing tag, in the group `close`, or one of the `value_markers`."""
        return re.compile(f"(?P<close>{re.escape(self.close_tag)})|{self.value_markers}", re.DOTALL)

    @cached_property
    def _json_format(self) -> "Hermes":
        hermes = Hermes()
        hermes.open_tag, hermes.close_tag = self.open_tag, self.close_tag
        return hermes


class Hermes(ToolFormat):
    """Parses `<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`."""

    name = "hermes"
    value_markers = r'\\.|(?P<toggle>")'

    def parse_call(self, body: str, schemas: Schemas) -> tuple[str, dict[str, Any]]:
        call = from_json(body, allow_inf_nan=False)
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            raise ValueError("the call has no name")
        arguments = call.get("arguments", call.get("parameters")) or {}
        arguments = from_json(arguments, allow_inf_nan=False) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            raise ValueError("the arguments are not an object")
        return call["name"], arguments

    def grammar(self, schemas: Schemas, tokenizer: "Tokenizer") -> str:
        # The command line imports this file for the formats' names, and should not wait for llguidance to load.
        from tpu_serve.engine.grammar import json_rule, tag_rule

        options = " | ".join(f"tool_{i}" for i in range(len(schemas)))
        opening, closing = tag_rule(self.open_tag, tokenizer), tag_rule(self.close_tag, tokenizer)
        rules = [f'call: {opening} "\\n" ({options}) "}}\\n" {closing}']
        for i, (name, parameters) in enumerate(schemas.items()):
            head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
            schema = {**(parameters or {"additionalProperties": False}), "type": "object"}
            rules.append(f"tool_{i}: {json.dumps(head, ensure_ascii=False)} {json_rule(schema)}")
        return "\n".join(rules)


class Glm45(ToolFormat):
    """Parses `<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>`."""

    name = "glm45"
    inner_tags = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    value_markers = "(?P<enter><arg_value>)|(?P<leave></arg_value>)"
    needs_close_tag = True

    def parse_call(self, body: str, schemas: Schemas) -> tuple[str, dict[str, Any]]:
        head = _match(r"\s*([^<\s]+)", body, 0)
        pairs = _pairs(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", body[head.end() :])
        return head[1], {key: _typed_value(value, key, schemas.get(head[1], {})) for key, value in pairs}


class Qwen3Coder(ToolFormat):
    """Parses `<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`."""

    name = "qwen3_coder"
    value_markers = "(?P<enter><parameter=)|(?P<leave></parameter>|</function>)"

    def parse_call(self, body: str, schemas: Schemas) -> tuple[str, dict[str, Any]]:
        name, rest = _match(r"<function=([^<>\s]+)>(.*)</function>\Z", body.strip(), 0).groups()
        # The model sometimes forgets to close a parameter.
        pairs = _pairs(r"\s*<parameter=([^<>]*)>(.*?)(?:</parameter>|(?=<parameter=)|\Z)", rest)
        schema = schemas.get(name, {})
        return name, {key: _typed_value(text.removeprefix("\n").removesuffix("\n"), key, schema) for key, text in pairs}


TOOL_FORMATS = {subclass.name: subclass() for subclass in ToolFormat.__subclasses__()}
# The detokenizer keeps the tags of every format, so that a call in the wrong syntax reaches the client intact.
TOOL_TAGS = {tag for each in TOOL_FORMATS.values() for tag in (each.open_tag, each.close_tag, *each.inner_tags)}


def _match(pattern: str, text: str, start: int) -> re.Match[str]:
    if not (found := re.compile(pattern, re.DOTALL).match(text, start)):
        raise ValueError(f"unexpected text at {start}")
    return found


def _pairs(pattern: str, text: str) -> Iterator[tuple[str, str]]:
    """Yields the key and the value of each match. The matches must cover the whole text."""
    start, end = 0, len(text.rstrip())
    while start < end:
        pair = _match(pattern, text, start)
        yield pair[1].strip(), pair[2]
        start = pair.end()


def _typed_value(text: str, key: str, schema: Mapping[str, Any]) -> Any:
    """Returns an argument's value: the text itself, unless it is JSON of another type that the schema allows."""
    try:
        value = from_json(PYTHON_LITERALS.get(text.strip(), text), allow_inf_nan=False)
    except ValueError:
        return text
    properties = schema.get("properties")
    allowed = _allowed_types(properties.get(key) if isinstance(properties, dict) else None, schema)
    if allowed & {"integer", "number"}:
        allowed |= {"integer", "number"}
    return value if not isinstance(value, str) and (not allowed or _type_of(value) in allowed) else text


def _allowed_types(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """Returns the JSON types that a schema mentions, following its alternatives and its references into `root`."""

    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [] if value is None else [value]

    types, pending, seen = set(), [schema], set()
    while pending:
        node = pending.pop()
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            types |= {*map(str, listed(node.get("type"))), *map(_type_of, listed(node.get("enum", node.get("const"))))}
            pending += [option for key in ("anyOf", "oneOf", "allOf") for option in listed(node.get(key))]
            if isinstance(reference := node.get("$ref"), str):
                target: Any = root
                for step in reference.split("/")[1:]:
                    target = target.get(step) if isinstance(target, Mapping) else None
                pending.append(target)
    return types


def _type_of(value: Any) -> str:
    return JSON_TYPES.get(type(value), "null")

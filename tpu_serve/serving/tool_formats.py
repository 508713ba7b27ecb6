"""How models write a call between <tool_call> and </tool_call>. A reader raises ValueError for what is no call."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from pydantic_core import from_json

Schemas = Mapping[str, Mapping[str, Any]]  # each tool's parameters

OPEN, CLOSE = "<tool_call>", "</tool_call>"
TAGS = (OPEN, CLOSE, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # as templates print them


class Format(NamedTuple):
    read: Callable[[str, Schemas], tuple[str, dict[str, Any]]]
    marks: re.Pattern[str]  # the closing tag, and what enters or leaves a value, within which that tag is only text
    needs_closing_tag: bool  # without it, a call that was cut short looks whole


def _read_json(body: str, _: Schemas) -> tuple[str, dict[str, Any]]:
    call = from_json(body, allow_inf_nan=False)
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("no name")
    arguments = call.get("arguments", call.get("parameters")) or {}
    arguments = from_json(arguments, allow_inf_nan=False) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are no object")
    return call["name"], arguments


def _read_glm(body: str, schemas: Schemas) -> tuple[str, dict[str, Any]]:
    head = _match(r"\s*([^<\s]+)", body, 0)
    pairs = _pairs(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", body[head.end() :])
    return head[1], {key: _typed(value, key, schemas.get(head[1], {})) for key, value in pairs}


def _read_qwen(body: str, schemas: Schemas) -> tuple[str, dict[str, Any]]:
    name, rest = _match(r"<function=([^<>\s]+)>(.*)</function>\Z", body.strip(), 0).groups()
    # The model sometimes forgets to close a parameter.
    pairs = _pairs(r"\s*<parameter=([^<>]*)>(.*?)(?:</parameter>|(?=<parameter=)|\Z)", rest)
    schema = schemas.get(name, {})
    return name, {key: _typed(value.removeprefix("\n").removesuffix("\n"), key, schema) for key, value in pairs}


def _match(pattern: str, text: str, start: int) -> re.Match[str]:
    if not (found := re.compile(pattern, re.DOTALL).match(text, start)):
        raise ValueError(f"unexpected text at {start}")
    return found


def _pairs(pattern: str, text: str) -> Iterator[tuple[str, str]]:
    start, end = 0, len(text.rstrip())
    while start < end:
        pair = _match(pattern, text, start)
        yield pair[1].strip(), pair[2]
        start = pair.end()


def _typed(text: str, key: str, schema: Mapping[str, Any]) -> Any:
    """A value is text, unless it is JSON of another type that the tool allows."""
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


def _marks(pattern: str) -> re.Pattern[str]:
    return re.compile(f"(?P<close>{CLOSE})|{pattern}", re.DOTALL)


FORMATS = {
    "hermes": Format(_read_json, _marks(r'\\.|(?P<toggle>")'), False),
    "glm45": Format(_read_glm, _marks("(?P<enter><arg_value>)|(?P<leave></arg_value>)"), True),
    "qwen3_coder": Format(_read_qwen, _marks("(?P<enter><parameter=)|(?P<leave></parameter>|</function>)"), False),
}

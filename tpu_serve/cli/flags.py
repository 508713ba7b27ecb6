"""Command-line flags, made from the fields of the settings, so that the two cannot drift apart."""

import argparse
import json
import types
from collections.abc import Collection
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

SHORT = {"tensor_parallel_size": ["-tp"]}


def add_flags(
    parser: argparse.ArgumentParser, title: str, settings: type[BaseModel], omit: Collection[str] = ()
) -> None:
    group = parser.add_argument_group(title)
    for name, field in settings.model_fields.items():
        if name not in omit:
            flags = [f"--{name.replace('_', '-')}", *SHORT.get(name, [])]
            group.add_argument(*flags, default=argparse.SUPPRESS, help=field.description, **_reader(field.annotation))


def given(arguments: argparse.Namespace, settings: type[BaseModel]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in settings.model_fields}


def with_dashes(words: list[str]) -> list[str]:
    """vLLM takes --max_model_len for --max-model-len."""
    parts = (word.partition("=") for word in words)
    return [
        (flag.replace("_", "-") if flag.startswith("--") and " " not in flag else flag) + equals + value
        for flag, equals, value in parts
    ]


def _reader(annotation: Any) -> dict[str, Any]:
    kind = _bare(annotation)
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind)}
    if get_origin(kind) is list:
        return _reader(get_args(kind)[0]) | {"action": "append"}
    if get_origin(kind) is dict:
        return {"type": _numbers_by_token, "metavar": "JSON"}
    return {"type": kind, "metavar": {int: "N", float: "X", str: "TEXT"}[kind]}


def _bare(annotation: Any) -> Any:
    """The type without its constraints and its `| None`."""
    wrapped = get_origin(annotation) in (Annotated, Union, types.UnionType)
    return _bare(get_args(annotation)[0]) if wrapped else annotation


def _numbers_by_token(text: str) -> dict[int, Any]:
    try:
        return {int(token): value for token, value in json.loads(text).items()}
    except (ValueError, AttributeError):
        raise argparse.ArgumentTypeError('expected a JSON object such as {"17": -100}') from None

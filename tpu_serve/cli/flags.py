"""Generates command-line flags from the fields of the config classes, so that the two cannot drift apart."""

import argparse
import json
import re
import types
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from fractions import Fraction
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from tpu_serve.config import EngineConfig, parse_partition

FlagOptions = dict[str, Any]  # keyword arguments of `add_argument`

SEVERAL: FlagOptions = {"nargs": "+", "action": "extend"}  # for a flag that takes a list of values
SHORT_FLAGS = {"tensor_parallel_size": ["-tp"], "pipeline_parallel_size": ["-pp"], "quantization": ["-q"]}
SUFFIX_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}  # as in vLLM


def add_flags(
    parser: argparse.ArgumentParser,
    title: str,
    settings: type[BaseModel],
    omit: Collection[str] = (),
    readers: Mapping[str, FlagOptions] = {},
) -> None:
    """Adds a group with one flag for each field of `settings`. The field's docstring becomes the help text.

    A flag's parsing follows from the field's type, and `readers` overrides it by field name. A flag that is not given
    is absent from the parsed arguments, so that the field keeps its own default.
    """
    group = parser.add_argument_group(title)
    for name, field in settings.model_fields.items():
        if name not in omit:
            flags = [f"--{name.replace('_', '-')}", *SHORT_FLAGS.get(name, [])]
            options = _options_for(field.annotation) | readers.get(name, {})
            group.add_argument(*flags, default=argparse.SUPPRESS, help=field.description, **options)


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    auto_or_integer = {"type": lambda text: None if text in ("auto", "-1") else _integer(text)}
    partition = {"type": _partition, "action": "store", "metavar": "N,N,..."}
    readers = {"max_model_len": auto_or_integer, "allowed_media_domains": SEVERAL, "pipeline_partition": partition}
    add_flags(parser, "engine", EngineConfig, omit=["enable_return_routed_experts"], readers=readers)


def json_value() -> FlagOptions:
    """Returns the options of a flag whose value is JSON."""
    return {"type": _json, "metavar": "JSON", "action": "store"}


def given(arguments: argparse.Namespace, settings: type[BaseModel]) -> dict[str, Any]:
    """Returns the fields of `settings` that were set on the command line."""
    return {name: value for name, value in vars(arguments).items() if name in settings.model_fields}


def normalize_flags(argv: list[str]) -> Iterator[str]:
    """Rewrites vLLM's alternative spellings of flags into the form that argparse knows.

    `--max_model_len` becomes `--max-model-len`, and `--flag.key 1` becomes `--flag={"key": 1}`.
    """
    remaining = iter(argv)
    for word in remaining:
        if not (match := re.fullmatch(r"(--[\w-]+)(?:\.(\w+))?(=.*)?", word, re.DOTALL)):
            yield word
            continue
        flag, key, value = match[1].replace("_", "-"), match[2], match[3] or ""
        if key:
            value = value[1:] if value else next(remaining, "")
            with suppress(ValueError):
                value = json.loads(value)
            value = f"={json.dumps({key: value})}"
        yield flag + value


class _MergeJson(argparse.Action):
    """Merges the JSON objects of a flag that is given several times."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, flag: Any = None) -> None:
        if not isinstance(value, dict):
            parser.error(f"{flag} takes a JSON object")
        setattr(namespace, self.dest, getattr(namespace, self.dest, {}) | value)


def _options_for(annotation: Any) -> FlagOptions:
    """Returns the argparse options that parse a value of this type."""
    kind = _base_type(annotation)
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is Literal:  # the config class validates the value
        return {"metavar": "{" + ",".join(get_args(kind)) + "}"}
    if get_origin(kind) is list:
        return _options_for(get_args(kind)[0]) | {"action": "append"}
    if get_origin(kind) is dict or is_dataclass(kind) or issubclass(kind, BaseModel):
        return json_value() | {"action": _MergeJson}
    return {"type": _integer if kind is int else kind, "metavar": {int: "N", float: "X", str: "TEXT"}[kind]}


def _base_type(annotation: Any) -> Any:
    """Returns the type without its constraints and without `| None`."""
    wrapped = get_origin(annotation) in (Annotated, Union, types.UnionType)
    return _base_type(get_args(annotation)[0]) if wrapped else annotation


def _integer(text: str) -> int:
    """Parses an integer with an optional suffix, such as 4k (4000) or 4K (4096)."""
    if not (match := re.fullmatch(r"(-?\d{1,30}(?:\.\d{1,9}(?=[kmgKMG]))?)([kmgKMG]?)", text)):
        raise argparse.ArgumentTypeError(f"expected a whole number, such as 4096 or 4K, but got {text!r}")
    return int(Fraction(match[1]) * SUFFIX_MULTIPLIERS[match[2]])


def _partition(text: str) -> list[int]:
    try:
        return parse_partition(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected each stage's layers, as 3,8,27,8, but got {text!r}") from None


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"expected JSON: {error}") from None

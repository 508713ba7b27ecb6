"""Numeric field types for pydantic models, and the translation of pydantic's errors into short messages."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, Strict, ValidationError

from tpu_serve.errors import TpuServeError


def _plain_int(value: Any) -> Any:
    is_integral = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    return int(value) if is_integral and not isinstance(value, bool) else value


# Accepts numpy's integers and 3.0, but not True or "3".
Integer = Annotated[int, Strict(), BeforeValidator(_plain_int)]
Count = Annotated[Integer, Field(ge=1)]
# The next three are sizes in a model's config, with bounds far above those of any real model. `SmallCount` has the
# tightest bound because planning takes time and memory in proportion to it.
SmallCount = Annotated[Count, Field(le=2**11)]  # layers, heads, experts, or the features of a head
Width = Annotated[Count, Field(le=2**24)]
Positions = Annotated[Count, Field(lt=2**31)]
Real = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Positive = Annotated[Real, Field(gt=0)]


@contextmanager
def reported_as(error_type: type[TpuServeError], subject: str = "") -> Iterator[None]:
    """Re-raises a pydantic `ValidationError` as `error_type`, with a short message that begins with `subject`."""
    try:
        yield
    except ValidationError as error:
        problems = "; ".join(_describe(problem) for problem in error.errors()[:8])
        raise error_type(f"{subject}: {problems}" if subject else problems) from None


def _describe(problem: Any) -> str:
    """Returns one of pydantic's errors as a clause that names the field."""
    name = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "missing":
        return f"{name} is missing"
    if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"{name} is not a supported option"
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    rule = problem["msg"].removeprefix("Input ")
    return f"{name or 'it'} {rule[0].lower()}{rule[1:]}, but is {reprlib.repr(problem['input'])}"

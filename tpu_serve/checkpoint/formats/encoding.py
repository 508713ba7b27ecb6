"""The terms in which every format is described. A value is `(stored - zero) * scale`."""

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import lru_cache

import regex

from tpu_serve.errors import CheckpointError

OUTPUTS, INPUTS = 0, 1
MATCH_SECONDS, MOST_REPEATS = 5, 10**5


@dataclass(frozen=True)
class Layout:
    """A module's tensors. In their names, {name} is that of the plain weight, and {module} is that without .weight."""

    values: str = "{name}"
    scales: tuple[str, ...] = ("{name}_scale", "{name}_scale_inv")  # despite its name, the second multiplies too
    zeros: str = "{name}_zero_point"
    group_index: str = "{name}_g_idx"
    transposed: bool = False  # all are [inputs, outputs]
    packed_along: int | None = None  # the values, in int32 words, unsigned. Zero points then are too, along the outputs
    order: tuple[int, ...] | None = None  # the place in a word of each value, if not the lowest bits first
    zeros_short_by: int = 0
    scales_divide: bool = False  # the file has the reciprocal of each scale


@dataclass(frozen=True)
class Encoding:
    layout: Layout
    dtype: str  # int4, int8 or FP8
    block: tuple[int | None, int | None]  # the outputs and the inputs that share a scale; None is all
    symmetric: bool = True
    meant_for_8bit_activations: bool = False


@dataclass(frozen=True)
class Group:
    encodings: Sequence[Encoding]  # a module has the first that its tensors fit
    targets: Sequence[str] | None = None  # regular expressions; None is any module
    names: Set[str] = frozenset()  # of further modules
    refusal: str | None = None  # what these modules have that cannot be run; a model may well have none of them


@dataclass(frozen=True)
class Quantization:
    groups: Sequence[Group]
    ignore: Sequence[str]  # matters only without tensors: files leave modules plain without listing them
    cache_type: str = "FP8"  # what the scales of keys and values were calibrated for
    unknown_keys: Set[str] = frozenset()

    def encodings_of(self, module: str) -> list[Encoding]:
        """A group that names the module rules. Names are often another library's, so without one, any group may."""
        named = [group for group in self.groups if module in group.names or _matches(module, group.targets or ())]
        if named and named[0].refusal:
            raise CheckpointError(f"quantization_config gives {module} {named[0].refusal}, which is not supported")
        groups = named[:1] or sorted(self.groups, key=lambda group: group.targets is not None)
        return [encoding for group in groups for encoding in group.encodings]

    def configured(self, module: str) -> Encoding | None:
        """What the config alone says of a projection."""
        targeted = any(group.targets is None or _matches(module, group.targets) for group in self.groups)
        return self.encodings_of(module)[0] if targeted and not _matches(module, self.ignore) else None


def _matches(module: str, patterns: Sequence[str]) -> bool:
    return any(_matches_one(module, pattern) for pattern in patterns)


def _matches_one(module: str, pattern: str) -> bool:
    """Unlike `re`, `regex` can give up on a pattern that backtracks without end."""
    try:
        return bool(_compiled(pattern).match(module, timeout=MATCH_SECONDS))
    except (regex.error, ValueError, RecursionError, TimeoutError) as error:
        raise CheckpointError(f"quantization_config has the invalid pattern {pattern[:200]!r}: {error}") from None


@lru_cache(maxsize=2**16)  # a config may name each module that it leaves plain
def _compiled(pattern: str) -> "regex.Pattern[str]":
    if math.prod(int(times) or 1 for times in regex.findall(r"\{(\d+)", pattern)) > MOST_REPEATS:
        raise ValueError("it repeats too often")  # `regex` writes each repeat out
    return regex.compile(pattern)

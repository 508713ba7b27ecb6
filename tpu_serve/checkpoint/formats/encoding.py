"""The types that every quantization format is translated into. Nothing outside `formats` knows a format by name."""

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import lru_cache

import regex

from tpu_serve.errors import CheckpointError

OUTPUTS, INPUTS = 0, 1
SCALE, SCALE_INV = "{name}_scale", "{name}_scale_inv"  # despite its name, the second usually multiplies too
MAX_MATCH_SECONDS, MAX_REPEATS = 5, 10**5  # limits on a regular expression from a config


@dataclass(frozen=True)
class Encoding:
    """How a quantized matrix is stored. Each weight is worth `(value - zero) * scale`.

    In the tensors' names, {name} stands for the unquantized weight's name, and {module} for that name without .weight.
    """

    # The numbers.
    dtype: str  # int4, int8 or FP8
    block: tuple[int | None, int | None] = (None, None)  # how many outputs and inputs share a scale; None means all
    symmetric: bool = True
    meant_for_8bit_activations: bool = False

    # The tensors' names.
    values_name: str = "{name}"
    scale_names: tuple[str, ...] = (SCALE, SCALE_INV)  # in order of preference
    zeros_name: str = "{name}_zero_point"
    group_index_name: str = "{name}_g_idx"

    # The tensors' layout.
    transposed: bool = False  # all tensors are [inputs, outputs]
    packed_along: int | None = None  # the axis on which values are packed into int32; zero points then are, on OUTPUTS
    packing_order: tuple[int, ...] | None = None  # the position in a word of each value; None means lowest bits first
    subtracted_from_zeros: int = 0  # GPTQ's first format stores each zero point minus 1
    scales_divide: bool = False  # the file has the reciprocal of each scale

    @property
    def tensor_names(self) -> tuple[str, ...]:
        """Every name that a tensor of the matrix may have. compressed-tensors also stores the unpacked shape."""
        return self.values_name, *self.scale_names, self.zeros_name, self.group_index_name, "{name}_shape"


@dataclass(frozen=True)
class ModuleGroup:
    """A set of modules that the config quantizes in the same way."""

    encodings: Sequence[Encoding]  # each module has the first of these that its tensors fit
    targets: Sequence[str] | None = None  # regular expressions for the modules' names; None matches any module
    names: Set[str] = frozenset()  # the exact names of further modules
    unsupported: str | None = None  # a feature that cannot be run; it is refused only if the model has such a module


@dataclass(frozen=True)
class Quantization:
    """A checkpoint's quantization config, in terms that do not depend on the tool that wrote it."""

    groups: Sequence[ModuleGroup]
    # Patterns of unquantized modules. Checkpoints do not list them all, so these matter only if there are no tensors.
    ignore: Sequence[str]
    cache_type: str = "FP8"  # the KV cache dtype for which k_scale and v_scale were calibrated
    unknown_keys: Set[str] = frozenset()

    def possible_encodings(self, module: str) -> list[Encoding]:
        """Returns the encodings that a module may have, the likeliest first.

        The first group that names the module decides. If none does, every group's encodings are possible, because
        configs often use another library's names for the modules.
        """
        named = [group for group in self.groups if module in group.names or _matches(module, group.targets or ())]
        if named and named[0].unsupported:
            raise CheckpointError(f"quantization_config gives {module} {named[0].unsupported}, which is not supported")
        groups = named[:1] or sorted(self.groups, key=lambda group: group.targets is not None)
        return [encoding for group in groups for encoding in group.encodings]

    def encoding_from_config(self, module: str) -> Encoding | None:
        """Returns a projection's encoding where there are no tensors to check, or None if it is not quantized."""
        targeted = any(group.targets is None or _matches(module, group.targets) for group in self.groups)
        return self.possible_encodings(module)[0] if targeted and not _matches(module, self.ignore) else None


def _matches(module: str, patterns: Sequence[str]) -> bool:
    return any(_matches_one(module, pattern) for pattern in patterns)


def _matches_one(module: str, pattern: str) -> bool:
    """Matches with `regex`, which unlike `re` can time out on a pattern that backtracks endlessly."""
    try:
        return bool(_compiled(pattern).match(module, timeout=MAX_MATCH_SECONDS))
    except (regex.error, ValueError, RecursionError, TimeoutError) as error:
        raise CheckpointError(f"quantization_config has the invalid pattern {pattern[:200]!r}: {error}") from None


@lru_cache(maxsize=2**16)  # a config may list every unquantized module by name
def _compiled(pattern: str) -> "regex.Pattern[str]":
    if math.prod(int(times) or 1 for times in regex.findall(r"\{(\d+)", pattern)) > MAX_REPEATS:
        raise ValueError("it repeats too often")  # `regex` unrolls each repeat, which takes memory
    return regex.compile(pattern)

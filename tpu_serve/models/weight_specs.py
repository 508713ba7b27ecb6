"""Specs of the tensors that a model needs from a checkpoint, and of how they are sharded.

A declared model has these as its leaves, where the loaded model has arrays. The functions that build them return `Any`,
so that a spec can stand in a field that is typed as an array.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tpu_serve.sharding.rules import Shard


class TensorRef(NamedTuple):
    """Where a checkpoint may store a projection: the tensor's name, and which of its `parts` equal slices of outputs.

    For experts, a name with `{expert}` means one tensor for each expert, and a name without means one fused tensor.
    """

    name: str
    part: int = 0
    parts: int = 1
    kernel: tuple[int, ...] | None = None  # if the tensor is a convolution, the shape that its inputs have in the file


@dataclass(frozen=True)
class Projection:
    """One projection: how its outputs are sharded, and the names that it may have. The first that exists is used."""

    shard: Shard
    places: tuple[TensorRef, ...]


def projection(shard: Shard, *places: str | TensorRef) -> Projection:
    return Projection(shard, tuple(TensorRef(place) if isinstance(place, str) else place for place in places))


# Only projections are quantized while loading. "sensitive" marks routers, the LM head and the vision tower.
Role = Literal["projection", "sensitive", "embedding"]


@dataclass(frozen=True)
class MatrixSpec:
    """Becomes a `Weight`."""

    parts: tuple[Projection, ...]  # concatenated on each device, as q, k and v are; each keeps its own scales
    inputs: Shard
    experts: Shard | None
    role: Role


@dataclass(frozen=True)
class VectorSpec:
    """Becomes a float32 vector, such as a bias or a norm's weight."""

    parts: tuple[Projection, ...]


@dataclass(frozen=True)
class CacheScalesSpec:
    """Becomes an attention module's k_scale and v_scale if the KV cache is in FP8, and otherwise None."""

    module: str
    kv_heads: Shard


def cache_scales(module: str, keys: Shard, head_dim: int) -> Any:
    spans = keys.spans and tuple(range(span.start // head_dim, span.stop // head_dim) for span in keys.spans)
    return CacheScalesSpec(module, Shard(keys.size // head_dim, keys.width // head_dim, spans))


def matrix(parts: Sequence[Projection], inputs: Shard, experts: Shard | None = None, role: Role = "projection") -> Any:
    return MatrixSpec(tuple(parts), inputs, experts, role)


def vector(*parts: Projection) -> Any:
    return VectorSpec(parts)

"""What a model asks of a checkpoint. A declared model has these as its leaves, where the loaded one has arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tpu_serve.sharding.rules import Shard


class TensorRef(NamedTuple):
    """A tensor's name, and which of its equal runs of outputs is meant.

    For experts, a name with `{expert}` stands for one tensor each, and a name without for all of them fused.
    """

    name: str
    part: int = 0
    parts: int = 1
    kernel: tuple[int, ...] | None = None  # a convolution's shape for the inputs


@dataclass(frozen=True)
class Projection:
    """One projection's outputs, and the places where publishers store them. The first that exists is used."""

    shard: Shard
    places: tuple[TensorRef, ...]


def projection(shard: Shard, *places: str | TensorRef) -> Projection:
    return Projection(shard, tuple(TensorRef(place) if isinstance(place, str) else place for place in places))


Role = Literal["projection", "sensitive", "embedding"]  # only projections are quantized while loading


@dataclass(frozen=True)
class MatrixSpec:
    parts: tuple[Projection, ...]  # joined on each device, each with its own scales
    inputs: Shard
    experts: Shard | None
    role: Role


@dataclass(frozen=True)
class VectorSpec:
    parts: tuple[Projection, ...]


@dataclass(frozen=True)
class CacheScalesSpec:
    """Those of an attention module's keys and values, which only a cache in FP8 has."""

    module: str
    kv_heads: Shard


def cache_scales(module: str, keys: Shard, head_dim: int) -> Any:
    spans = keys.spans and tuple(range(span.start // head_dim, span.stop // head_dim) for span in keys.spans)
    return CacheScalesSpec(module, Shard(keys.size // head_dim, keys.width // head_dim, spans))


def matrix(parts: Sequence[Projection], inputs: Shard, experts: Shard | None = None, role: Role = "projection") -> Any:
    return MatrixSpec(tuple(parts), inputs, experts, role)


def vector(*parts: Projection) -> Any:
    return VectorSpec(parts)

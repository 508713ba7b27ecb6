"""Helpers that the GPU kernels share. Triton's tiles are powers of two, so what overhangs an array must be masked."""

from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Bool, Float32, Int32, Shaped

MIN_TILE = 16  # the side of the smallest matmul that tensor cores run


class Visit(NamedTuple):
    """One tile of a span of rows, such as an expert's or a sequence's.

    A program beyond the last visit gets `first >= end`, and must not use `span`.
    """

    span: Int32[Array, ""]
    first: Int32[Array, ""]
    end: Int32[Array, ""]  # the end of the span, which may lie beyond the tile


def max_visits(rows: int, spans: int, tile: int) -> int:
    """Returns the number of visits in the worst case, in which each span spends a visit on a single row."""
    spans = min(spans, rows)
    return spans + (rows - spans) // tile


def load_list(ref: Any, count: int, first: int = 0) -> Shaped[Array, " padded"]:
    """Loads `count` entries from `first` on, padded with zeros to a power of two."""
    index = jnp.arange(pl.next_power_of_2(count))
    return load(ref.at[first + index], index < count)


def find_visit(sizes: Int32[Array, " spans"], tile: int, visit: Int32[Array, ""]) -> Visit:
    """Returns visit number `visit` of spans that lie back to back from row 0.

    Each program finds its visit itself, which saves the kernel launches that would build a work list.
    """
    if len(sizes) == 1:
        return Visit(jnp.int32(0), visit * tile, sizes.sum())
    index, tiles = jnp.arange(len(sizes)), pl.cdiv(sizes, tile)
    passed = jnp.cumsum(tiles) <= visit
    span = passed.astype(jnp.int32).sum()
    first = visit * tile + jnp.where(passed, sizes - tiles * tile, 0).sum()
    return Visit(span, first, jnp.where(index <= span, sizes, 0).sum())


def within(index: Int32[Array, "*shape"], size: int, tile: int) -> Bool[Array, "*shape"] | None:
    """Returns the bounds mask of an axis that is read in tiles, or None if the tiles divide it evenly."""
    return index < size if size % tile else None


def load(ref: Any, *masks: Bool[Array, "..."] | None) -> Shaped[Array, "..."]:
    """Loads a tile, with zeros wherever any mask is false."""
    mask = _all_of(masks, ref.shape)
    return plt.load(ref, mask=mask, other=None if mask is None else jnp.zeros((), ref.dtype))


def store(ref: Any, value: Shaped[Array, "..."], *masks: Bool[Array, "..."] | None) -> None:
    """Stores a tile, converted to the ref's type, wherever all masks are true."""
    plt.store(ref, value.astype(ref.dtype), mask=_all_of(masks, ref.shape))


def _all_of(masks: tuple[Array | None, ...], shape: tuple[int, ...]) -> Bool[Array, "..."] | None:
    present = [mask for mask in masks if mask is not None]
    return jnp.broadcast_to(reduce(jnp.logical_and, present), shape) if present else None


def dot(left: Shaped[Array, "m k"], right: Shaped[Array, "k n"]) -> Float32[Array, "m n"] | Int32[Array, "m n"]:
    return jnp.dot(
        left,
        right,
        preferred_element_type=jnp.int32 if left.dtype == jnp.int8 else jnp.float32,
        precision=lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT,
    )

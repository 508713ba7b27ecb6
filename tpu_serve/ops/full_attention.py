"""Attention of every row to every other, for images. It is XLA's on all back ends.

Tiles of queries meet tiles of keys under a running softmax, so memory is a tile's, and work follows the rows in use.
"""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from tpu_serve.operands.ragged import pad_rows, round_up

TILE = 1024

Heads = Float[Array, "rows heads head_dim"]


def full_attention(queries: Heads, keys: Heads, values: Heads, count: Int32[Array, ""]) -> Heads:
    """Rows from `count` on may hold anything, and come out undefined."""
    rows, heads, head_dim = queries.shape
    tile = min(TILE, rows)
    tiles, in_use = -(-count // tile), jnp.arange(rows)[:, None, None] < count
    queries, keys, values = (
        pad_rows(jnp.where(in_use, each, 0), round_up(rows, tile)).reshape(-1, tile, heads, head_dim).swapaxes(1, 2)
        for each in (queries, keys, values)
    )
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else lax.Precision.DEFAULT
    multiply = partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)

    def absorb(ours: Array, j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old_peak, total, mixed = carry
        scores = multiply("hqd,hkd->hqk", ours, keys[j]) * head_dim**-0.5
        scores = jnp.where(j * tile + jnp.arange(tile) < count, scores, -jnp.inf)
        peak = jnp.maximum(old_peak, scores.max(2, keepdims=True))
        weights, fade = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
        mixed = mixed * fade + multiply("hqk,hkd->hqd", weights.astype(values.dtype), values[j])
        return peak, total * fade + weights.sum(2, keepdims=True), mixed

    def attend(i: Array, out: Array) -> Array:
        start = (jnp.full((heads, tile, 1), -jnp.inf), jnp.zeros((heads, tile, 1)), jnp.zeros(queries.shape[1:]))
        _, total, mixed = lax.fori_loop(0, tiles, partial(absorb, queries[i]), start)
        return out.at[i].set((mixed / total).astype(out.dtype))

    return lax.fori_loop(0, tiles, attend, jnp.zeros_like(queries)).swapaxes(1, 2).reshape(-1, heads, head_dim)[:rows]

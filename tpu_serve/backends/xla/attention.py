"""Attention in XLA. Tiles of queries meet tiles of keys under an online softmax, so memory use is that of one tile.

The loops have dynamic lengths, so the work follows the tokens that are in use and not the padding.
"""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32, Shaped

from tpu_serve.backends.backend import Backend
from tpu_serve.backends.xla.layouts import as_stored
from tpu_serve.operands.kv_cache import KVCache, from_rows
from tpu_serve.operands.ragged import MASKED, BlockTable, RaggedBatch, pad_rows, round_up, tile_visits

QUERY_TILE, KEY_TILE = 32, 256  # in tokens, for paged attention
FULL_ATTENTION_TILE = 1024

Destinations = tuple[Int32[Array, " tokens"], Int32[Array, " tokens"]]  # each token's block, and its row in that block
Heads = Float[Array, "rows heads head_dim"]


def prepare_write_kv(cache: KVCache, batch: RaggedBatch, block_table: BlockTable, tokens: int) -> Destinations:
    """Sends padding tokens to a block that is out of range, so that the write drops them."""
    _, num_blocks, block_size, _ = cache.shape
    sequence, position = batch.locate(tokens)
    block = block_table[batch.slots[sequence], 0, position // block_size]
    return jnp.where(jnp.arange(tokens) < batch.token_count, block, num_blocks), position % block_size


def write_kv(
    _: Backend, rows: Shaped[Array, "tokens width"], cache: KVCache, layer: Int32[Array, ""], destinations: Destinations
) -> KVCache:
    return cache.at[layer, *destinations].set(rows, mode="drop")


def paged_attention(
    _: Backend,
    queries: Float[Array, "tokens kv_heads group head_dim"],
    cache: KVCache,
    layer: Int32[Array, ""],
    batch: RaggedBatch,
    block_table: BlockTable,
    *,
    scale: float,
) -> Float[Array, "tokens kv_heads group head_dim"]:
    tokens, kv_heads, _group, head_dim = queries.shape
    block_size = cache.shape[2]
    blocks_per_tile = min(max(KEY_TILE // block_size, 1), block_table.shape[2])
    key_tile, query_tile = blocks_per_tile * block_size, min(QUERY_TILE, tokens)
    queries = pad_rows(queries, round_up(tokens, query_tile)).astype(jnp.float32)
    starts, ends = batch.query_offsets[:-1], batch.query_offsets[1:]
    visits = tile_visits(starts, ends, query_tile, capacity=len(queries) // query_tile + len(starts) - 1)

    def visit(i: Array, out: Array) -> Array:
        sequence, first = visits.span[i], visits.tile[i] * query_tile
        tile = lax.dynamic_slice_in_dim(queries, first, query_tile)
        token = (first + jnp.arange(query_tile))[:, None, None, None]
        position = token + batch.lengths[sequence] - ends[sequence]
        length = jnp.minimum(position.max() + 1, batch.lengths[sequence])

        def accumulate(j: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            previous, total, weighted = state
            entries = j * blocks_per_tile + jnp.arange(blocks_per_tile)
            blocks = block_table.at[batch.slots[sequence], 0, entries].get(mode="clip")
            key_position = j * key_tile + jnp.arange(key_tile)
            rows = as_stored(cache[layer, blocks]).reshape(key_tile, -1)
            rows = jnp.where((key_position < length)[:, None], rows, 0)  # a weight of zero does not cancel a NaN
            keys, values = (x.astype(jnp.float32) for x in from_rows(rows, kv_heads, head_dim))
            scores = jnp.einsum("thgd,shd->thgs", tile, keys, precision="highest") * scale
            scores = jnp.where(key_position <= position, scores, MASKED)
            maximum = jnp.maximum(previous, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - maximum), jnp.exp(previous - maximum)
            update = jnp.einsum("thgs,shd->thgd", weights, values, precision="highest")
            return maximum, decay * total + weights.sum(-1, keepdims=True), decay * weighted + update

        zeros = jnp.zeros_like(tile[..., :1])
        initial = (zeros + MASKED, zeros, jnp.zeros_like(tile))
        _, total, weighted = lax.fori_loop(0, -(-length // key_tile), accumulate, initial)
        in_sequence = (token >= starts[sequence]) & (token < ends[sequence])
        result = jnp.where(in_sequence, weighted / total, lax.dynamic_slice_in_dim(out, first, query_tile))
        return lax.dynamic_update_slice_in_dim(out, result, first, axis=0)

    return lax.fori_loop(0, visits.used, visit, jnp.zeros_like(queries))[:tokens]


def full_attention(_: Backend, queries: Heads, keys: Heads, values: Heads, count: Int32[Array, ""]) -> Heads:
    rows, heads, head_dim = queries.shape
    tile = min(FULL_ATTENTION_TILE, rows)
    tiles, in_use = -(-count // tile), jnp.arange(rows)[:, None, None] < count
    queries, keys, values = (
        pad_rows(jnp.where(in_use, x, 0), round_up(rows, tile)).reshape(-1, tile, heads, head_dim).swapaxes(1, 2)
        for x in (queries, keys, values)
    )
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else lax.Precision.DEFAULT
    multiply = partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)

    def accumulate(query_tile: Array, j: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        previous, total, weighted = state
        scores = multiply("hqd,hkd->hqk", query_tile, keys[j]) * head_dim**-0.5
        scores = jnp.where(j * tile + jnp.arange(tile) < count, scores, -jnp.inf)
        maximum = jnp.maximum(previous, scores.max(2, keepdims=True))
        weights, decay = jnp.exp(scores - maximum), jnp.exp(previous - maximum)
        weighted = weighted * decay + multiply("hqk,hkd->hqd", weights.astype(values.dtype), values[j])
        return maximum, total * decay + weights.sum(2, keepdims=True), weighted

    def attend(i: Array, out: Array) -> Array:
        initial = (jnp.full((heads, tile, 1), -jnp.inf), jnp.zeros((heads, tile, 1)), jnp.zeros(queries.shape[1:]))
        _, total, weighted = lax.fori_loop(0, tiles, partial(accumulate, queries[i]), initial)
        return out.at[i].set((weighted / total).astype(out.dtype))

    return lax.fori_loop(0, tiles, attend, jnp.zeros_like(queries)).swapaxes(1, 2).reshape(-1, heads, head_dim)[:rows]

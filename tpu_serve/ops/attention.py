"""Causal attention of a ragged batch over a paged pool, which gains the batch's keys and values in place.

A row of the pool is one token: for each KV head its key, then its value, then any padding that the back end wants.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32, Shaped

from tpu_serve.ops.backend import Backend
from tpu_serve.ops.cpu import calls as cpu
from tpu_serve.ops.layouts import as_stored
from tpu_serve.pallas_kernels import kv_write
from tpu_serve.pallas_kernels import paged_attention as tpu
from tpu_serve.pallas_kernels.ragged import RaggedBatch, pad_rows, round_up, tile_visits
from tpu_serve.weight import reinterpret

Pool = Shaped[Array, "layers pages page_size width"]
Writes = kv_write.Patches | tuple[Int32[Array, " tokens"], Int32[Array, " tokens"]]  # else a page and a row each

TILE_TOKENS, BLOCK_TOKENS = 32, 256


def pool_width(kv_heads: int, head_dim: int, backend: Backend) -> int:
    return kv_heads * round_up(2 * head_dim, backend.alignment)


def page_size_multiple(backend: Backend) -> int:
    return kv_write.TILE_ROWS if backend.kernels == "pallas" else 1


def plan_writes(batch: RaggedBatch, tokens: int, pool: Pool, backend: Backend) -> Writes:
    """Where the batch's tokens go. It is the same in each layer, and XLA would not move it out of their loop."""
    _, pages, page_size, _ = pool.shape
    if backend.kernels == "pallas":
        return kv_write.plan_patches(batch, tokens, page_size)
    sequence, position = batch.locate(tokens)
    page = jnp.where(jnp.arange(tokens) < batch.token_count, batch.page_table[sequence, position // page_size], pages)
    return page, position % page_size


def paged_attention(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    keys: Float[Array, "tokens kv_heads head_dim"],
    values: Float[Array, "tokens kv_heads head_dim"],
    pool: Pool,
    layer: Int32[Array, ""],
    batch: RaggedBatch,
    writes: Writes,
    backend: Backend,
    *,
    scale: float,
) -> tuple[Float[Array, "tokens kv_heads group head_dim"], Pool]:
    """All writes come before any read, so a sequence may attend to pages that another fills in the same call."""
    tokens, kv_heads, head_dim = keys.shape
    padding = jnp.zeros((tokens, kv_heads, pool.shape[-1] // kv_heads - 2 * head_dim), keys.dtype)
    rows = jnp.concatenate([keys, values, padding], axis=-1).reshape(tokens, -1).astype(_element_type(pool))
    if isinstance(writes, kv_write.Patches) and backend.chip:
        pool = kv_write.write_kv(rows, pool, layer, writes, chip=backend.chip, interpret=backend.interpret)
        out = tpu.paged_attention(
            queries, pool, layer, batch, scale=scale, chip=backend.chip, interpret=backend.interpret
        )
        return out, pool
    pool = pool.at[layer, *writes].set(reinterpret(rows, pool.dtype), mode="drop")
    attend = cpu.paged_attention if backend.kernels == "native" else _reference
    return attend(queries, pool, layer, batch, scale).astype(queries.dtype), pool


def _element_type(pool: Pool) -> Any:
    return jnp.bfloat16 if pool.dtype == jnp.uint16 else pool.dtype


def _reference(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    pool: Pool,
    layer: Int32[Array, ""],
    batch: RaggedBatch,
    scale: float,
) -> Float[Array, "tokens kv_heads group head_dim"]:
    """An online softmax in loops of dynamic length, so that the work follows the tokens in use."""
    tokens, kv_heads, _, head_dim = queries.shape
    page_size = pool.shape[2]
    pages_per_block = min(max(BLOCK_TOKENS // page_size, 1), batch.page_table.shape[1])
    block_tokens, tile_tokens = pages_per_block * page_size, min(TILE_TOKENS, tokens)
    queries = pad_rows(queries, round_up(tokens, tile_tokens)).astype(jnp.float32)
    starts, ends = batch.query_offsets[:-1], batch.query_offsets[1:]
    visits = tile_visits(starts, ends, tile_tokens, capacity=len(queries) // tile_tokens + len(starts) - 1)

    def visit(i: Array, out: Array) -> Array:
        sequence, first = visits.span[i], visits.tile[i] * tile_tokens
        tile = lax.dynamic_slice_in_dim(queries, first, tile_tokens)
        token = (first + jnp.arange(tile_tokens))[:, None, None, None]
        position = token + batch.lengths[sequence] - ends[sequence]
        length = jnp.minimum(position.max() + 1, batch.lengths[sequence])

        def fold(block: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            previous, total, weighted = state
            pages = batch.page_table.at[sequence, block * pages_per_block + jnp.arange(pages_per_block)].get(
                mode="clip"
            )
            rows = reinterpret(as_stored(pool[layer, pages]), _element_type(pool)).reshape(block_tokens, kv_heads, -1)
            key_position = block * block_tokens + jnp.arange(block_tokens)
            rows = jnp.where((key_position < length)[:, None, None], rows, 0).astype(jnp.float32)  # 0 * NaN is NaN
            scores = jnp.einsum("thgd,shd->thgs", tile, rows[..., :head_dim], precision="highest") * scale
            scores = jnp.where(key_position <= position, scores, tpu.MASKED)
            maximum = jnp.maximum(previous, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - maximum), jnp.exp(previous - maximum)
            update = jnp.einsum("thgs,shd->thgd", weights, rows[..., head_dim : 2 * head_dim], precision="highest")
            return maximum, decay * total + weights.sum(-1, keepdims=True), decay * weighted + update

        zeros = jnp.zeros_like(tile[..., :1])
        initial = (zeros + tpu.MASKED, zeros, jnp.zeros_like(tile))
        _, total, weighted = lax.fori_loop(0, -(-length // block_tokens), fold, initial)
        ours = (token >= starts[sequence]) & (token < ends[sequence])
        result = jnp.where(ours, weighted / total, lax.dynamic_slice_in_dim(out, first, tile_tokens))
        return lax.dynamic_update_slice_in_dim(out, result, first, axis=0)

    return lax.fori_loop(0, visits.used, visit, jnp.zeros_like(queries))[:tokens]

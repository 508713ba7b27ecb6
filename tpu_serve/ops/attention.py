"""Causal attention of a ragged batch over a paged pool, which gains the batch's keys and values in place."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32, Shaped

from tpu_serve.backends.backend import Backend
from tpu_serve.backends.cpu import calls as cpu
from tpu_serve.operands.ragged import MASKED, RaggedBatch, pad_rows, round_up, tile_visits
from tpu_serve.ops.layouts import as_stored
from tpu_serve.ops.pool import Pool, from_rows, to_rows, unit_of
from tpu_serve.pallas_kernels.tpu import kv_write
from tpu_serve.pallas_kernels.tpu import paged_attention as tpu

Writes = kv_write.Patches | tuple[Int32[Array, " tokens"], Int32[Array, " tokens"]]  # else a page and a row each

TILE_TOKENS, BLOCK_TOKENS = 32, 256


def plan_writes(batch: RaggedBatch, tokens: int, pool: Pool, backend: Backend) -> Writes:
    """Where the batch's tokens go. It is the same in each layer, and XLA would not move it out of their loop."""
    _, pages, page_size, _ = pool.shape
    if backend.kernels == "pallas":
        return kv_write.plan_patches(batch, tokens, page_size, pool.dtype)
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
    cache_scales: Float32[Array, "2 kv_heads"] | None = None,
) -> tuple[Float[Array, "tokens kv_heads group head_dim"], Pool]:
    """All writes come before any read, so a sequence may attend to pages that another fills in the same call.

    A pool of FP8 needs `cache_scales`, by which its keys and values are divided. The kernels never see them.
    """
    if cache_scales is None:
        return _attend(queries, to_rows(keys, values, pool), pool, layer, batch, writes, backend, scale)
    rows = to_rows(keys / cache_scales[0, :, None], values / cache_scales[1, :, None], pool)
    of_keys, of_values = cache_scales[..., None, None] * unit_of(pool)
    out, pool = _attend((queries * of_keys).astype(queries.dtype), rows, pool, layer, batch, writes, backend, scale)
    return (out * of_values).astype(out.dtype), pool


def _attend(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    rows: Shaped[Array, "tokens width"],
    pool: Pool,
    layer: Int32[Array, ""],
    batch: RaggedBatch,
    writes: Writes,
    backend: Backend,
    scale: float,
) -> tuple[Float[Array, "tokens kv_heads group head_dim"], Pool]:
    if isinstance(writes, kv_write.Patches) and backend.chip:
        pool = kv_write.write_kv(rows, pool, layer, writes, chip=backend.chip, interpret=backend.interpret)
        out = tpu.paged_attention(
            queries, pool, layer, batch, scale=scale, chip=backend.chip, interpret=backend.interpret
        )
        return out, pool
    pool = pool.at[layer, *writes].set(rows, mode="drop")
    if backend.kernels == "triton" and backend.card:
        from tpu_serve.pallas_kernels.gpu import paged_attention as gpu

        out = gpu.paged_attention(
            queries, pool, layer, batch, scale=scale, card=backend.card, interpret=backend.interpret
        )
        return out, pool
    attend = cpu.paged_attention if backend.kernels == "native" else _reference
    return attend(queries, pool, layer, batch, scale).astype(queries.dtype), pool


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
            key_position = block * block_tokens + jnp.arange(block_tokens)
            rows = as_stored(pool[layer, pages]).reshape(block_tokens, -1)
            rows = jnp.where((key_position < length)[:, None], rows, 0)  # 0 * NaN is NaN
            keys, values = (each.astype(jnp.float32) for each in from_rows(rows, kv_heads, head_dim))
            scores = jnp.einsum("thgd,shd->thgs", tile, keys, precision="highest") * scale
            scores = jnp.where(key_position <= position, scores, MASKED)
            maximum = jnp.maximum(previous, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - maximum), jnp.exp(previous - maximum)
            update = jnp.einsum("thgs,shd->thgd", weights, values, precision="highest")
            return maximum, decay * total + weights.sum(-1, keepdims=True), decay * weighted + update

        zeros = jnp.zeros_like(tile[..., :1])
        initial = (zeros + MASKED, zeros, jnp.zeros_like(tile))
        _, total, weighted = lax.fori_loop(0, -(-length // block_tokens), fold, initial)
        ours = (token >= starts[sequence]) & (token < ends[sequence])
        result = jnp.where(ours, weighted / total, lax.dynamic_slice_in_dim(out, first, tile_tokens))
        return lax.dynamic_update_slice_in_dim(out, result, first, axis=0)

    return lax.fori_loop(0, visits.used, visit, jnp.zeros_like(queries))[:tokens]

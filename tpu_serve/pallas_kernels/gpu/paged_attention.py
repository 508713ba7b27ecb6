"""Ragged paged attention for GPUs: prefill chunks and decodes in one call, over a cache that holds their keys already.

Memory. A row of the cache is one token, with a key and a value for each KV head. A step gathers a block of tokens
through the page table, so pages may be of any size. The query heads that share a KV head, for a tile of tokens, are the
rows of one matmul.

Loops. The grid is (KV head, split, visit), where a visit is a tile of one sequence's queries. A program loops over the
blocks up to its tile's last position, under an online softmax in float32. Few decodes would leave most of the card
idle, so then each takes only a share of the blocks, and XLA joins the shares by their softmax's sums.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float, Int32

from tpu_serve.devices.cards import Card
from tpu_serve.operands.ragged import MASKED, BlockTable, RaggedBatch
from tpu_serve.operands.weight import FP8
from tpu_serve.pallas_kernels.gpu.tiles import MIN_TILE, dot, find_visit, load, load_list, most_visits, store, within
from tpu_serve.pallas_kernels.gpu.unpacking import unpack

PREFILL_ROWS = 64
BLOCK_BYTES = 2**14  # of keys
SPLIT_TOKENS, MAX_SPLITS = 128, 16  # the least that is worth a program, and the most programs for a tile
PROGRAMS_PER_CORE = 4


@dataclass(frozen=True)
class _Tiling:
    rows: int
    tokens: int  # whose heads fit the rows
    lanes: int
    block: int
    splits: int


def paged_attention(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    cache: Float[Array, "layers pages page_size width"],
    layer: Int32[Array, ""],
    batch: RaggedBatch,
    block_table: BlockTable,
    *,
    scale: float,
    card: Card,
    interpret: bool,
) -> Float[Array, "tokens kv_heads group head_dim"]:
    tokens, kv_heads, group, head_dim = queries.shape
    sequences, pages_per_sequence = len(batch.lengths), block_table.shape[2]
    exact = jnp.float32 in (queries.dtype, cache.dtype)
    rows = max(MIN_TILE if tokens <= sequences or exact else PREFILL_ROWS, pl.next_power_of_2(group))
    lanes = max(pl.next_power_of_2(head_dim), MIN_TILE)
    block = min(max(BLOCK_BYTES // (lanes * (8 if exact else 2)), MIN_TILE), SPLIT_TOKENS)
    visits = most_visits(tokens, sequences, rows // group)
    wanted = PROGRAMS_PER_CORE * card.cores // (visits * kv_heads)
    splits = max(min(wanted, pages_per_sequence * cache.shape[2] // SPLIT_TOKENS, MAX_SPLITS), 1)

    out, log_sums = pl.pallas_call(
        partial(_kernel, _Tiling(rows, rows // group, lanes, block, splits), card, scale),
        name="paged_attention",
        out_shape=(
            jax.ShapeDtypeStruct((splits, *queries.shape), jnp.float32 if splits > 1 else queries.dtype),
            jax.ShapeDtypeStruct((splits, tokens, kv_heads, group), jnp.float32),
        ),
        grid=(kv_heads, splits, visits),
        compiler_params=plt.CompilerParams(num_warps=2 if rows == MIN_TILE and not exact else 4, num_stages=3),
        interpret=interpret,
    )(layer, batch.query_offsets, batch.lengths, batch.slots, block_table, queries, cache)
    if splits == 1:
        return out[0]
    return (out * jax.nn.softmax(log_sums, axis=0)[..., None]).sum(0).astype(queries.dtype)


def _kernel(
    tiling: _Tiling,
    card: Card,
    scale: float,
    layer_ref: Any,
    offsets: Any,
    lengths: Any,
    slots: Any,
    block_table: Any,
    queries_ref: Any,
    cache: Any,
    out: Any,
    log_sums: Any,
) -> None:
    head, split = pl.program_id(0), pl.program_id(1)
    (sequences,) = lengths.shape
    counts = load_list(offsets, sequences, first=1) - load_list(offsets, sequences)
    sequence, first, end = find_visit(counts, tiling.tokens, pl.program_id(2))
    (_, _, group, head_dim), page_size = queries_ref.shape, cache.shape[2]

    @pl.when(first < end)
    def _if_in_use() -> None:
        layer, shift, last = layer_ref[...], lengths[sequence] - end, jnp.minimum(first + tiling.tokens, end)
        table_row = slots[sequence]
        row, lane = jnp.arange(tiling.rows)[:, None], jnp.arange(tiling.lanes)[None]
        token, seen = first + lax.div(row, group), last + shift
        heads, ours, in_head = (token, head, lax.rem(row, group)), token < last, within(lane, head_dim, tiling.lanes)
        queries = load(queries_ref.at[*heads, lane], ours, in_head)

        def fold(block: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            previous, total, weighted = state
            position = block * tiling.block + jnp.arange(tiling.block)
            cached = position < seen  # the other rows hold leftovers, and a weight of zero does not cancel a NaN
            page = load(block_table.at[table_row, 0, lax.div(position, page_size)], cached)
            slot = (layer, page[:, None], lax.rem(position, page_size)[:, None])

            def piece(index: Array) -> Array:
                return load(cache.at[*slot, index * head_dim + lane], cached[:, None], in_head)

            if cache.dtype == jnp.int16:  # a key and a value of FP8 in each word
                keys, values = unpack(piece(head), FP8, queries.dtype, card)
            else:
                keys, values = piece(2 * head), piece(2 * head + 1)
            scores = dot(queries, keys.astype(queries.dtype).T) * scale
            scores = jnp.where(position <= token + shift, scores, MASKED)
            maximum = jnp.maximum(previous, scores.max(axis=1, keepdims=True))
            weights, decay = jnp.exp(scores - maximum), jnp.exp(previous - maximum)
            update = dot(weights.astype(queries.dtype), values.astype(queries.dtype))
            return maximum, decay * total + weights.sum(axis=1, keepdims=True), decay * weighted + update

        blocks = pl.cdiv(seen, tiling.block)
        share = pl.cdiv(blocks, tiling.splits)
        zeros = jnp.zeros(row.shape, jnp.float32)
        initial = (zeros + MASKED, zeros, jnp.zeros(queries.shape, jnp.float32))
        maximum, total, weighted = lax.fori_loop(split * share, jnp.minimum((split + 1) * share, blocks), fold, initial)
        total = jnp.where(total == 0, 1, total)  # in a share without blocks, whose maximum keeps it out of the sum
        store(out.at[split, *heads, lane], weighted * (1 / total), ours, in_head)
        store(log_sums.at[split, *heads], maximum + jnp.log(total), ours)

"""Ragged paged attention for GPUs. One call serves prefill chunks and decodes, whose keys are already in the cache.

Memory. A row of the KV cache is one token, with a key and a value for each KV head. A fetch gathers a fixed number of
tokens, looking up each one's block in the block table, so blocks may be of any size. The rows of one matmul are the
query heads that share a KV head, for a tile of tokens.

Loops. The grid is (KV head, split, visit), where a visit is a tile of one sequence's queries. A program loops over the
fetches up to its tile's last position, with an online softmax in float32. A few decodes would leave most of the GPU
idle, so then the fetches are split among several programs, and XLA merges their outputs by their log-sum-exps.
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
from tpu_serve.pallas_kernels.gpu.tiles import MIN_TILE, dot, find_visit, load, load_list, max_visits, store, within
from tpu_serve.pallas_kernels.gpu.unpacking import unpack

PREFILL_ROWS = 64
FETCH_BYTES = 2**14  # the size of one fetch's keys
SPLIT_TOKENS = 128  # the fewest keys that are worth a program
MAX_SPLITS = 16
PROGRAMS_PER_CORE = 4


@dataclass(frozen=True)
class _Tiling:
    rows: int
    tokens: int  # the number of tokens whose query heads fit in `rows`
    lanes: int
    fetch_tokens: int
    splits: int


def paged_attention(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    cache: Float[Array, "layers blocks block_size width"],
    layer: Int32[Array, ""],
    batch: RaggedBatch,
    block_table: BlockTable,
    *,
    scale: float,
    card: Card,
    interpret: bool,
) -> Float[Array, "tokens kv_heads group head_dim"]:
    """Returns each token's causal attention over its sequence. The results of padding tokens are undefined."""
    tokens, kv_heads, group, head_dim = queries.shape
    sequences, blocks_per_sequence = len(batch.lengths), block_table.shape[2]
    is_float32 = jnp.float32 in (queries.dtype, cache.dtype)
    rows = max(MIN_TILE if tokens <= sequences or is_float32 else PREFILL_ROWS, pl.next_power_of_2(group))
    lanes = max(pl.next_power_of_2(head_dim), MIN_TILE)
    fetch_tokens = min(max(FETCH_BYTES // (lanes * (8 if is_float32 else 2)), MIN_TILE), SPLIT_TOKENS)
    visits = max_visits(tokens, sequences, rows // group)
    splits_to_fill = PROGRAMS_PER_CORE * card.cores // (visits * kv_heads)
    splits = max(min(splits_to_fill, blocks_per_sequence * cache.shape[2] // SPLIT_TOKENS, MAX_SPLITS), 1)

    out, log_sums = pl.pallas_call(
        partial(_kernel, _Tiling(rows, rows // group, lanes, fetch_tokens, splits), card, scale),
        name="paged_attention",
        out_shape=(
            jax.ShapeDtypeStruct((splits, *queries.shape), jnp.float32 if splits > 1 else queries.dtype),
            jax.ShapeDtypeStruct((splits, tokens, kv_heads, group), jnp.float32),
        ),
        grid=(kv_heads, splits, visits),
        compiler_params=plt.CompilerParams(num_warps=2 if rows == MIN_TILE and not is_float32 else 4, num_stages=3),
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
    (_, _, group, head_dim), block_size = queries_ref.shape, cache.shape[2]

    @pl.when(first < end)
    def _if_in_use() -> None:
        # A token's index on the flat axis plus `shift` is its position in its sequence.
        layer, shift, last = layer_ref[...], lengths[sequence] - end, jnp.minimum(first + tiling.tokens, end)
        slot = slots[sequence]
        row, lane = jnp.arange(tiling.rows)[:, None], jnp.arange(tiling.lanes)[None]
        token, end_key = first + lax.div(row, group), last + shift
        heads, in_tile, in_head = (token, head, lax.rem(row, group)), token < last, within(lane, head_dim, tiling.lanes)
        queries = load(queries_ref.at[*heads, lane], in_tile, in_head)

        def attend_to_fetch(fetch: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            previous, total, weighted = state
            position = fetch * tiling.fetch_tokens + jnp.arange(tiling.fetch_tokens)
            cached = position < end_key  # later rows are stale, and a weight of zero does not cancel a NaN
            block_ids = load(block_table.at[slot, jnp.int32(0), lax.div(position, block_size)], cached)
            cache_rows = (layer, block_ids[:, None], lax.rem(position, block_size)[:, None])

            def load_head(index: Array) -> Array:
                return load(cache.at[*cache_rows, index * head_dim + lane], cached[:, None], in_head)

            if cache.dtype == jnp.int16:  # each word holds an FP8 key and an FP8 value
                keys, values = unpack(load_head(head), FP8, queries.dtype, card)
            else:
                keys, values = load_head(2 * head), load_head(2 * head + 1)
            scores = dot(queries, keys.astype(queries.dtype).T) * scale
            scores = jnp.where(position <= token + shift, scores, MASKED)
            maximum = jnp.maximum(previous, scores.max(axis=1, keepdims=True))
            weights, decay = jnp.exp(scores - maximum), jnp.exp(previous - maximum)
            update = dot(weights.astype(queries.dtype), values.astype(queries.dtype))
            return maximum, decay * total + weights.sum(axis=1, keepdims=True), decay * weighted + update

        fetches = pl.cdiv(end_key, tiling.fetch_tokens)
        split_fetches = pl.cdiv(fetches, tiling.splits)
        zeros = jnp.zeros(row.shape, jnp.float32)
        initial = (zeros + MASKED, zeros, jnp.zeros(queries.shape, jnp.float32))
        first_fetch, end_fetch = split * split_fetches, jnp.minimum((split + 1) * split_fetches, fetches)
        maximum, total, weighted = lax.fori_loop(first_fetch, end_fetch, attend_to_fetch, initial)
        total = jnp.where(total == 0, 1, total)  # for an empty split, whose maximum keeps it out of the merge
        store(out.at[split, *heads, lane], weighted * (1 / total), in_tile, in_head)
        store(log_sums.at[split, *heads], maximum + jnp.log(total), in_tile)

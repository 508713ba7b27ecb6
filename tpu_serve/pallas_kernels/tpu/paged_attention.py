"""Ragged paged attention for TPUs. One call serves prefill chunks and decodes, whose keys are already in the cache.

Memory. A KV cache block is [block_size, width] in HBM, so one DMA brings it for all heads. Within a token's row, each
KV head has its key, its value, and padding up to a multiple of 128 lanes. With a head_dim of 64, a key and its value
therefore share one register. The queries are then padded with zeros to 128 lanes, and the output is the upper 64 lanes
of the product of the softmax weights with those registers. Queries are [kv_heads, tokens * group, lanes], so the query
heads that share a KV head are the rows of one matmul. Keys and values reach VMEM in fetches of up to `FETCH_TOKENS`
tokens; kv_stream.py has those DMAs and the block table's.

Loops, from the outside in:
1. The grid goes over aligned tiles of the flat token axis.
2. A tile goes over the sequences that have queries in it. Each sequence computes on the smallest window of rows that
   holds those queries: a decode's, a speculative draft's, or the whole tile.
3. A sequence goes over its fetches, up to its last position in the tile. The next fetch is always in flight, even if
   it belongs to the next sequence or the next tile.
4. A fetch is attended to in chunks, and only the chunks that reach the queries' positions are masked. A decode is
   bound by latency, so it takes the whole fetch as one chunk.
5. A chunk goes over the KV heads.

The softmax is online, with its state in float32. A row's maximum is repeated in all lanes, and its sum is spread over
them.
"""

import math
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int32

from tpu_serve.devices.chips import LANES, MIB, SMEM_BYTES, Chip
from tpu_serve.operands.ragged import MASKED, BlockTable, RaggedBatch, pad_rows, round_up
from tpu_serve.pallas_kernels.tpu.control import pin_to_hbm, switch_on_size
from tpu_serve.pallas_kernels.tpu.kv_stream import RING_ROWS, Fetch, KVStream, StreamScratch, stream_scratch

TILE_ROWS, DRAFT_ROWS, ROW_ALIGNMENT = 1024, 128, 16
FETCH_TOKENS, FETCH_BYTES = 4096, 4 * MIB  # a fetch stays within both, before it is rounded up to blocks and chunks
CHUNK_TOKENS = 512

TABLE_ALIGNMENT = LANES  # a DMA moves whole tiles, so blocks_per_sequence must be a multiple of this
MAX_BLOCKS_PER_SEQUENCE = SMEM_BYTES // 2 // (RING_ROWS * 4)  # the block table's rows may take half of SMEM


@dataclass(frozen=True)
class _Config:
    group: int  # query heads per KV head
    windows: tuple[int, ...]  # ascending sizes in tokens; each starts at a multiple of the first; the last is the tile
    chunk_tokens: int
    scale: float


class _Metadata(NamedTuple):
    """The batch's description, which is prefetched into SMEM."""

    header: Any  # the layer, and the number of sequences in use
    first_sequence: Any  # the range of sequences that have queries in each tile
    end_sequence: Any
    query_offsets: Any
    lengths: Any
    slots: Any


class _Softmax(NamedTuple):
    """The online softmax's state for each KV head and row of the window."""

    maximum: Any
    total: Any
    weighted_values: Any


class _Fetched(NamedTuple):
    """A fetch that has arrived in VMEM."""

    ref: Any
    valid: Array  # the rows from here on hold stale data; it exceeds the buffer if more fetches follow
    first_query: Array  # the position of the window's first token, counted from the fetch's first key


def paged_attention(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    cache: Float[Array, "layers blocks block_size width"],
    layer: Int32[Array, ""],
    batch: RaggedBatch,
    block_table: BlockTable,
    *,
    scale: float,
    chip: Chip,
    interpret: bool,
) -> Float[Array, "tokens kv_heads group head_dim"]:
    """Returns each token's causal attention over its sequence. Every sequence in use must have at least one query."""
    tokens, kv_heads, group, head_dim = queries.shape
    (_, blocks, block_size, width), blocks_per_sequence = cache.shape, block_table.shape[2]
    if blocks_per_sequence % TABLE_ALIGNMENT or blocks_per_sequence > MAX_BLOCKS_PER_SEQUENCE:
        raise ValueError(
            f"a block table's rows must be padded to a multiple of {TABLE_ALIGNMENT} blocks, and have at most "
            f"{MAX_BLOCKS_PER_SEQUENCE}, not {blocks_per_sequence}"
        )
    lanes = head_dim if head_dim % LANES == 0 else width // kv_heads
    windows = _windows(tokens, group)
    tile_tokens = windows[-1]
    tiles, tile_rows = pl.cdiv(tokens, tile_tokens), tile_tokens * group
    max_length = min(blocks, blocks_per_sequence) * block_size
    max_fetch = min(FETCH_TOKENS, FETCH_BYTES // (width * cache.dtype.itemsize), max_length)
    chunk_tokens = min(round_up(max_fetch, LANES), CHUNK_TOKENS)
    fetch_tokens = round_up(max_fetch, math.lcm(chunk_tokens, block_size))

    rows = pad_rows(queries, tiles * tile_tokens).swapaxes(0, 1).reshape(kv_heads, -1, head_dim)
    rows = jnp.pad(rows, [(0, 0), (0, 0), (0, lanes - head_dim)])
    tile_starts = jnp.arange(tiles)[:, None] * tile_tokens
    in_use = batch.lengths > 0
    metadata = _Metadata(
        header=jnp.stack([layer, in_use.sum()]),
        first_sequence=(in_use & (batch.query_offsets[1:] <= tile_starts)).sum(1),
        end_sequence=(in_use & (batch.query_offsets[:-1] < tile_starts + tile_tokens)).sum(1),
        query_offsets=batch.query_offsets,
        lengths=batch.lengths,
        slots=batch.slots,
    )
    tile, in_hbm = pl.BlockSpec((kv_heads, tile_rows, lanes), lambda i, _: (0, i, 0)), pl.BlockSpec(memory_space=pl.ANY)
    softmax = _Softmax(
        maximum=pltpu.VMEM((kv_heads, tile_rows, LANES), jnp.float32),
        total=pltpu.VMEM((kv_heads, tile_rows, LANES), jnp.float32),
        weighted_values=pltpu.VMEM((kv_heads, tile_rows, lanes), jnp.float32),
    )
    out = pl.pallas_call(
        partial(_kernel, _Config(group, windows, chunk_tokens, scale)),
        name="paged_attention",
        out_shape=jax.ShapeDtypeStruct(rows.shape, queries.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(tiles,),
            in_specs=[tile, in_hbm, in_hbm],
            out_specs=tile,
            scratch_shapes=[stream_scratch(cache, block_table, fetch_tokens), softmax],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("arbitrary",), vmem_limit_bytes=chip.vmem_bytes, disable_bounds_checks=True
        ),
        interpret=interpret,
    )(metadata, rows, cache, pin_to_hbm(block_table, interpret))
    out = out if lanes == head_dim else out[..., head_dim : 2 * head_dim]
    return out.reshape(kv_heads, -1, group, head_dim).swapaxes(0, 1)[:tokens]


def _windows(tokens: int, group: int) -> tuple[int, ...]:
    """Returns the distinct sizes, in tokens, of a decode's window, a draft's window and the tile."""
    decode = ROW_ALIGNMENT // math.gcd(group, ROW_ALIGNMENT)
    tile = round_up(min(max(TILE_ROWS // group, 1), tokens), decode)
    draft = min(round_up(max(DRAFT_ROWS // group, 1), decode), tile)
    return tuple(sorted({decode, draft, tile}))


def _kernel(
    config: _Config,
    metadata: _Metadata,
    queries: Any,
    cache: Any,
    block_table: Any,
    out: Any,
    scratch: StreamScratch,
    softmax: _Softmax,
) -> None:
    tile, tile_tokens, fetch_tokens = pl.program_id(0), config.windows[-1], scratch.buffers.shape[1]
    tile_start, tile_end = tile * tile_tokens, (tile + 1) * tile_tokens
    layer, sequences = metadata.header[0], metadata.header[1]
    stream = KVStream(cache, block_table, layer, sequences, metadata.lengths, metadata.slots, scratch)

    def visible_keys(sequence: Array | int, end_token: Array) -> Array:
        """Returns how many keys are visible to the sequence's queries that lie before `end_token`."""
        return metadata.lengths[sequence] - jnp.maximum(metadata.query_offsets[sequence + 1] - end_token, 0)

    pl.when(tile == 0)(lambda: stream.begin(visible_keys(0, tile_end)))
    out[...] = jnp.zeros_like(out)

    @pl.loop(metadata.first_sequence[tile], metadata.end_sequence[tile])
    def _each_sequence(sequence: Array) -> None:
        query_start, query_end = metadata.query_offsets[sequence], metadata.query_offsets[sequence + 1]
        pl.when(query_start >= tile_start)(lambda: stream.enter(sequence))  # otherwise an earlier tile entered it
        # The sequence's queries are this tile's tokens from `low` up to `high`.
        low, high = jnp.maximum(query_start, tile_start) - tile_start, jnp.minimum(query_end, tile_end) - tile_start
        aligned_low, end_key = low & -config.windows[0], visible_keys(sequence, tile_end)
        successor = jnp.where(query_end > tile_end, sequence, sequence + 1)  # the next to be visited, in any tile

        def await_fetch(first_key: Array) -> Any:
            """Returns the buffer of the fetch that begins at `first_key`, after starting the one that follows it."""
            is_last = first_key + fetch_tokens >= end_key

            def next_fetch() -> Fetch:
                owner = jnp.where(is_last, successor, sequence)
                its_tile_end = jnp.where(is_last & (query_end >= tile_end), tile_end + tile_tokens, tile_end)
                return Fetch(owner, jnp.where(is_last, 0, first_key + fetch_tokens), visible_keys(owner, its_tile_end))

            return stream.advance(~is_last | (successor < sequences), next_fetch)

        def attend(window: int) -> None:
            first_token = 0 if window == tile_tokens else jnp.minimum(aligned_low, tile_tokens - window)
            first_row, count = first_token * config.group, window * config.group
            rows = pl.ds(first_row if isinstance(first_row, int) else pl.multiple_of(first_row, ROW_ALIGNMENT), count)
            for state, initial in zip(softmax, (MASKED, 0, 0), strict=True):
                state[:, :count] = jnp.full((state.shape[0], count, state.shape[2]), initial, jnp.float32)

            @pl.loop(0, end_key, step=fetch_tokens)
            def _each_fetch(first_key: Array) -> None:
                first_query = end_key - high + first_token - first_key
                fetched = _Fetched(await_fetch(first_key), end_key - first_key, first_query)
                _attend_to_fetch(config, queries, rows, softmax, fetched)

            result = softmax.weighted_values[:, :count] * (1 / softmax.total[:, :count].sum(axis=2, keepdims=True))
            row = first_row + lax.broadcasted_iota(jnp.int32, result.shape, 1)
            in_sequence = (row >= low * config.group) & (row < high * config.group)
            out[:, rows] = jnp.where(in_sequence, result, out[:, rows].astype(jnp.float32)).astype(out.dtype)

        switch_on_size(high - aligned_low, config.windows, attend)


def _attend_to_fetch(config: _Config, queries: Any, rows: Any, softmax: _Softmax, fetched: _Fetched) -> None:
    """Splits a fetch into chunks, and adds each to the softmax's state."""
    attend = partial(_attend_to_chunk, config, queries, rows, softmax, fetched)
    chunk, fetch_tokens = config.chunk_tokens, fetched.ref.shape[0]
    is_decode = rows.size == config.windows[0] * config.group
    if is_decode and fetch_tokens <= FETCH_TOKENS:  # the block size may force a fetch that is too long for one chunk
        sizes = sorted({round_up(fetch_tokens // divisor, chunk) for divisor in (8, 4, 2, 1)})
        switch_on_size(fetched.valid, sizes, partial(attend, 0, masked=True))
        return
    end = jnp.minimum(fetched.valid, fetch_tokens)
    unmasked_end = jnp.clip(lax.div(fetched.first_query + 1, chunk) * chunk, 0, fetch_tokens)

    def attend_at(masked: bool, first: Array) -> None:
        attend(pl.multiple_of(first, chunk), chunk, masked)

    pl.loop(0, unmasked_end, step=chunk)(partial(attend_at, False))
    pl.loop(unmasked_end, end, step=chunk)(partial(attend_at, True))


def _attend_to_chunk(
    config: _Config, queries: Any, rows: Any, softmax: _Softmax, fetched: _Fetched, first: Any, size: int, masked: bool
) -> None:
    """Adds `size` of a fetch's keys and values, from row `first` on, to the softmax's state."""
    (kv_heads, _, lanes), count = queries.shape, rows.size
    head_width, to_base_2 = fetched.ref.shape[1] // kv_heads, config.scale * math.log2(math.e)
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else lax.Precision.DEFAULT
    dot = partial(lax.dot_general, precision=precision, preferred_element_type=jnp.float32)

    if masked:
        pl.when(fetched.valid < first + size)(partial(_zero_stale_rows, fetched, first + size))

    @pl.loop(0, kv_heads, unroll=count < LANES)  # with few rows, the units are idle unless the heads overlap
    def _each_head(head: Array) -> None:
        keys, values = (
            fetched.ref[pl.ds(first, size), pl.ds(pl.multiple_of(head * head_width + offset, LANES), lanes)]
            for offset in (0, head_width - lanes)
        )
        keys, values = keys.astype(queries.dtype), values.astype(queries.dtype)
        scores = dot(queries[head, rows], keys, (((1,), (1,)), ((), ())))
        if masked:
            # A row's token is row // group. Multiplying the other side instead spares the vector unit a division.
            row, key = lax.broadcasted_iota(jnp.int32, (count, 1), 0), lax.broadcasted_iota(jnp.int32, (1, size), 1)
            scores = jnp.where((key + (first - fetched.first_query)) * config.group <= row, scores, MASKED)
        pieces, previous = jnp.split(scores, size // LANES, axis=1), softmax.maximum[head, :count]
        maximum = jnp.maximum(previous, reduce(jnp.maximum, pieces).max(axis=1, keepdims=True))
        decay, *weights = (jnp.exp2((each - maximum) * to_base_2) for each in (previous, *pieces))
        softmax.maximum[head, :count] = maximum
        softmax.total[head, :count] = reduce(jnp.add, weights, decay * softmax.total[head, :count])
        update = dot(jnp.concatenate(weights, axis=1).astype(values.dtype), values, (((1,), (0,)), ((), ())))
        decay = jnp.concatenate([decay] * (lanes // LANES), axis=1)
        softmax.weighted_values[head, :count] = decay * softmax.weighted_values[head, :count] + update


def _zero_stale_rows(fetched: _Fetched, end: Array | int) -> None:
    """Zeroes the buffer from its first stale row up to `end`, because a weight of zero does not cancel a NaN.

    Rows of a narrow type are packed into 32-bit words, so the rows at the boundary are masked bit by bit.
    """
    dtype, boundary = fetched.ref.dtype, pl.multiple_of(fetched.valid & -LANES, LANES)
    words = pltpu.bitcast(fetched.ref[pl.ds(boundary, LANES)], jnp.int32)
    valid_bits = (fetched.valid - boundary) * 8 * dtype.itemsize - 32 * lax.broadcasted_iota(jnp.int32, words.shape, 0)
    words = jnp.where(valid_bits < 32, words & ~(-1 << jnp.clip(valid_bits, 0, 31)), words)
    fetched.ref[pl.ds(boundary, LANES)] = pltpu.bitcast(words, dtype)

    @pl.loop(boundary + LANES, end, step=LANES)
    def _zero_whole_rows(first: Array) -> None:
        fetched.ref[pl.ds(pl.multiple_of(first, LANES), LANES)] = pltpu.bitcast(jnp.zeros_like(words), dtype)

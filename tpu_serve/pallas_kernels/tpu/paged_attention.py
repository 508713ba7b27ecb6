"""Ragged paged attention for TPUs: prefill chunks and decodes in one call, over a cache that holds their keys already.

Memory. A page is [page_size, kv_heads * slab] in HBM, so one DMA brings it for all heads, and a head is a slice of
whole lanes. A slab is a head's key, its value, and padding to 128 lanes. Heads of 64 therefore share a register:
their queries are padded with zeros, and their output is the upper half of the product. Queries are
[kv_heads, tokens * group, lanes]: the heads that share a KV head are the rows of one matmul. Page tables lie in SMEM.

Loops. The grid goes over aligned tiles of the flat token axis, then over the sequences in a tile, then over a
sequence's blocks of pages up to the tile's last position. Blocks are double-buffered, across sequences and tiles as
well. A sequence computes on the smallest window of rows that holds its queries: a decode's, a draft's, or the tile. A
decode waits on latency, so it folds a whole block at once. The others go in chunks, and mask only those that need it.

The softmax is online, with its state in float32, a row's maximum repeated in all lanes and its total spread over them.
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

from tpu_serve.devices.chips import LANES, MIB, Chip
from tpu_serve.operands.ragged import MASKED, BlockTable, RaggedBatch, pad_rows, round_up
from tpu_serve.pallas_kernels.tpu.control import await_pieces, with_least

TILE_ROWS, DRAFT_ROWS, ROW_ALIGNMENT = 1024, 128, 16
CHUNK_TOKENS, FETCH_TOKENS, BLOCK_BYTES = 512, 4096, 4 * MIB
UNROLLED_PAGES = 4
TABLE_ALIGNMENT, MAX_BLOCKS_PER_SEQUENCE = 128, 2**16


@dataclass(frozen=True)
class _Shape:
    group: int  # query heads for each KV head
    windows: tuple[int, ...]  # in tokens. Each begins at a multiple of the first, and the last is the tile
    chunk_tokens: int
    pages_per_sequence: int
    scale: float


class _Lists(NamedTuple):
    header: Any  # the layer, and the number of sequences
    first_sequence: Any  # of each tile
    end_sequence: Any
    query_offsets: Any
    lengths: Any
    page_table: Any


class _Scratch(NamedTuple):
    blocks: Any
    semaphores: Any
    state: Any  # the slot that holds, or awaits, the next block, and that block's pages
    maximum: Any
    total: Any
    weighted: Any


def paged_attention(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    cache: Float[Array, "layers pages page_size width"],
    layer: Int32[Array, ""],
    batch: RaggedBatch,
    block_table: BlockTable,
    *,
    scale: float,
    chip: Chip,
    interpret: bool,
) -> Float[Array, "tokens kv_heads group head_dim"]:
    tokens, kv_heads, group, head_dim = queries.shape
    _, _, page_size, width = cache.shape
    pages_per_sequence = block_table.shape[2]
    lanes = head_dim if head_dim % LANES == 0 else width // kv_heads
    least = ROW_ALIGNMENT // math.gcd(group, ROW_ALIGNMENT)
    tile_tokens = round_up(min(max(TILE_ROWS // group, 1), tokens), least)
    windows = tuple(sorted({least, min(round_up(max(DRAFT_ROWS // group, 1), least), tile_tokens), tile_tokens}))
    tiles, tile_rows = pl.cdiv(tokens, tile_tokens), tile_tokens * group
    longest = min(FETCH_TOKENS, BLOCK_BYTES // (width * cache.dtype.itemsize), pages_per_sequence * page_size)
    chunk_tokens = min(round_up(longest, LANES), CHUNK_TOKENS)
    block_tokens = round_up(longest, math.lcm(chunk_tokens, page_size))

    rows = pad_rows(queries, tiles * tile_tokens).swapaxes(0, 1).reshape(kv_heads, -1, head_dim)
    rows = jnp.pad(rows, [(0, 0), (0, 0), (0, lanes - head_dim)])
    tile_starts = jnp.arange(tiles)[:, None] * tile_tokens
    used = batch.lengths > 0
    lists = _Lists(
        header=jnp.stack([layer, used.sum()]),
        first_sequence=(used & (batch.query_offsets[1:] <= tile_starts)).sum(1),
        end_sequence=(used & (batch.query_offsets[:-1] < tile_starts + tile_tokens)).sum(1),
        query_offsets=batch.query_offsets,
        lengths=batch.lengths,
        page_table=block_table[batch.slots].ravel(),
    )
    tile = pl.BlockSpec((kv_heads, tile_rows, lanes), lambda i, _: (0, i, 0))
    scratch = _Scratch(
        blocks=pltpu.VMEM((2, block_tokens, width), cache.dtype),
        semaphores=pltpu.SemaphoreType.DMA((2,)),
        state=pltpu.SMEM((2,), jnp.int32),
        maximum=pltpu.VMEM((kv_heads, tile_rows, LANES), jnp.float32),
        total=pltpu.VMEM((kv_heads, tile_rows, LANES), jnp.float32),
        weighted=pltpu.VMEM((kv_heads, tile_rows, lanes), jnp.float32),
    )
    out = pl.pallas_call(
        partial(_kernel, _Shape(group, windows, chunk_tokens, pages_per_sequence, scale)),
        name="paged_attention",
        out_shape=jax.ShapeDtypeStruct(rows.shape, queries.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(tiles,),
            in_specs=[tile, pl.BlockSpec(memory_space=pl.ANY)],
            out_specs=tile,
            scratch_shapes=[scratch],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("arbitrary",), vmem_limit_bytes=chip.vmem_bytes, disable_bounds_checks=True
        ),
        interpret=interpret,
    )(lists, rows, cache)
    out = out if lanes == head_dim else out[..., head_dim : 2 * head_dim]
    return out.reshape(kv_heads, -1, group, head_dim).swapaxes(0, 1)[:tokens]


def _kernel(shape: _Shape, lists: _Lists, queries: Any, cache: Any, out: Any, scratch: _Scratch) -> None:
    tile, tile_tokens, block_tokens = pl.program_id(0), shape.windows[-1], scratch.blocks.shape[1]
    tile_start, tile_end = tile * tile_tokens, (tile + 1) * tile_tokens
    fetch = partial(_fetch_block, shape, lists, cache, scratch)

    def keys_seen(sequence: Array | int, by_token: Array) -> Array:
        """By a sequence's queries before this token."""
        return lists.lengths[sequence] - jnp.maximum(lists.query_offsets[sequence + 1] - by_token, 0)

    @pl.when(tile == 0)
    def _() -> None:
        scratch.state[0] = 0
        fetch(0, 0, keys_seen(0, tile_end), 0)

    out[...] = jnp.zeros_like(out)

    @pl.loop(lists.first_sequence[tile], lists.end_sequence[tile])
    def _each_sequence(sequence: Array) -> None:
        query_end, seen = lists.query_offsets[sequence + 1], keys_seen(sequence, tile_end)
        low = jnp.maximum(lists.query_offsets[sequence], tile_start) - tile_start
        high = jnp.minimum(query_end, tile_end) - tile_start
        successor = jnp.where(query_end > tile_end, sequence, sequence + 1)

        def next_block(first_key: Array) -> Any:
            """Starts to fetch the block after this one, and waits for this one."""
            slot, pages, last = scratch.state[0], scratch.state[1], first_key + block_tokens >= seen
            scratch.state[0] = 1 - slot

            @pl.when(~last | (successor < lists.header[1]))
            def _() -> None:
                owner = jnp.where(last, successor, sequence)
                its_tile_end = jnp.where(last & (query_end >= tile_end), tile_end + tile_tokens, tile_end)
                fetch(owner, jnp.where(last, 0, first_key + block_tokens), keys_seen(owner, its_tile_end), 1 - slot)

            await_pieces(scratch.blocks.at[slot], cache.shape[2], pages, scratch.semaphores.at[slot])
            return scratch.blocks.at[slot]

        def attend(tokens: int) -> None:
            first_token = 0 if tokens == tile_tokens else jnp.minimum(low & -shape.windows[0], tile_tokens - tokens)
            first_row, count = first_token * shape.group, tokens * shape.group
            rows = pl.ds(first_row if isinstance(first_row, int) else pl.multiple_of(first_row, ROW_ALIGNMENT), count)
            for state, initial in ((scratch.maximum, MASKED), (scratch.total, 0), (scratch.weighted, 0)):
                state[:, :count] = jnp.full((state.shape[0], count, state.shape[2]), initial, jnp.float32)

            @pl.loop(0, seen, step=block_tokens)
            def _each_block(first_key: Array) -> None:
                keys = _Keys(next_block(first_key), seen - first_key, seen - high + first_token - first_key)
                _fold_block(shape, queries, rows, scratch, keys)

            result = scratch.weighted[:, :count] * (1 / scratch.total[:, :count].sum(axis=2, keepdims=True))
            row = first_row + lax.broadcasted_iota(jnp.int32, result.shape, 1)
            ours = (row >= low * shape.group) & (row < high * shape.group)
            out[:, rows] = jnp.where(ours, result, out[:, rows].astype(jnp.float32)).astype(out.dtype)

        with_least(high - (low & -shape.windows[0]), shape.windows, attend)


def _fetch_block(
    shape: _Shape, lists: _Lists, cache: Any, scratch: _Scratch, sequence: Any, first_key: Any, seen: Array, slot: Any
) -> None:
    layer, page_size = lists.header[0], cache.shape[2]
    pages = lax.div(jnp.minimum(seen - first_key, scratch.blocks.shape[1]) + page_size - 1, page_size)
    first = sequence * shape.pages_per_sequence + lax.div(first_key, page_size)
    scratch.state[1] = pages

    def start(count: int, at: Array) -> None:
        table = lists.page_table.at[pl.ds(first + at, count)]
        run = scratch.blocks.at[slot, pl.ds(pl.multiple_of(at * page_size, page_size), count * page_size)]
        for i, page in enumerate([table[i] for i in range(count)]):
            target = run.at[pl.ds(i * page_size, page_size)]
            pltpu.make_async_copy(cache.at[layer, page], target, scratch.semaphores.at[slot]).start()

    unrolled = min(UNROLLED_PAGES, pl.next_power_of_2(scratch.blocks.shape[1] // page_size + 1) // 2)
    pl.loop(0, pages & -unrolled, step=unrolled)(partial(start, unrolled))
    pl.loop(pages & -unrolled, pages)(partial(start, 1))


class _Keys(NamedTuple):
    """A block. The rows past `filled` hold leftovers."""

    ref: Any
    filled: Array
    first_query: Array  # its position, counted from the block's first key


def _fold_block(shape: _Shape, queries: Any, rows: Any, scratch: _Scratch, keys: _Keys) -> None:
    fold, chunk, whole = partial(_fold, shape, queries, rows, scratch, keys), shape.chunk_tokens, keys.ref.shape[0]
    if rows.size == shape.windows[0] * shape.group and whole <= FETCH_TOKENS:  # else a page is that long
        sizes = sorted({round_up(whole // share, chunk) for share in (8, 4, 2, 1)})
        with_least(keys.filled, sizes, partial(fold, 0, masked=True))
        return
    end = jnp.minimum(keys.filled, whole)
    before_queries = jnp.clip(lax.div(keys.first_query + 1, chunk) * chunk, 0, whole)

    def fold_chunk(masked: bool, at: Array) -> None:
        fold(pl.multiple_of(at, chunk), chunk, masked)

    pl.loop(0, before_queries, step=chunk)(partial(fold_chunk, False))
    pl.loop(before_queries, end, step=chunk)(partial(fold_chunk, True))


def _clear(block: _Keys, end: Array | int) -> None:
    """Zeroes the leftovers, since a weight of zero does not cancel a NaN. Packed rows are masked as words."""
    dtype, edge = block.ref.dtype, pl.multiple_of(block.filled & -LANES, LANES)
    words = pltpu.bitcast(block.ref[pl.ds(edge, LANES)], jnp.int32)
    bits = (block.filled - edge) * 8 * dtype.itemsize - 32 * lax.broadcasted_iota(jnp.int32, words.shape, 0)
    words = jnp.where(bits < 32, words & ~(-1 << jnp.clip(bits, 0, 31)), words)
    block.ref[pl.ds(edge, LANES)] = pltpu.bitcast(words, dtype)

    @pl.loop(edge + LANES, end, step=LANES)
    def _(at: Array) -> None:
        block.ref[pl.ds(pl.multiple_of(at, LANES), LANES)] = pltpu.bitcast(jnp.zeros_like(words), dtype)


def _fold(
    shape: _Shape, queries: Any, rows: Any, scratch: _Scratch, block: _Keys, first: Any, size: int, masked: bool
) -> None:
    """Folds `size` keys into the softmax's state."""
    (kv_heads, _, lanes), count = queries.shape, rows.size
    slab, to_base_2 = block.ref.shape[1] // kv_heads, shape.scale * math.log2(math.e)
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else lax.Precision.DEFAULT
    dot = partial(lax.dot_general, precision=precision, preferred_element_type=jnp.float32)

    if masked:
        pl.when(block.filled < first + size)(partial(_clear, block, first + size))

    @pl.loop(0, kv_heads, unroll=count < LANES)  # few rows leave the units idle unless heads overlap
    def _each_head(head: Array) -> None:
        keys, values = (
            block.ref[pl.ds(first, size), pl.ds(pl.multiple_of(head * slab + offset, LANES), lanes)]
            for offset in (0, slab - lanes)
        )
        keys, values = keys.astype(queries.dtype), values.astype(queries.dtype)
        scores = dot(queries[head, rows], keys, (((1,), (1,)), ((), ())))
        if masked:
            # A row's token is row // group; multiplying the other side spares the vector unit a division.
            row, key = lax.broadcasted_iota(jnp.int32, (count, 1), 0), lax.broadcasted_iota(jnp.int32, (1, size), 1)
            scores = jnp.where((key + (first - block.first_query)) * shape.group <= row, scores, MASKED)
        pieces, previous = jnp.split(scores, size // LANES, axis=1), scratch.maximum[head, :count]
        maximum = jnp.maximum(previous, reduce(jnp.maximum, pieces).max(axis=1, keepdims=True))
        decay, *weights = (jnp.exp2((each - maximum) * to_base_2) for each in (previous, *pieces))
        scratch.maximum[head, :count] = maximum
        scratch.total[head, :count] = reduce(jnp.add, weights, decay * scratch.total[head, :count])
        update = dot(jnp.concatenate(weights, axis=1).astype(values.dtype), values, (((1,), (0,)), ((), ())))
        decay = jnp.concatenate([decay] * (lanes // LANES), axis=1)
        scratch.weighted[head, :count] = decay * scratch.weighted[head, :count] + update

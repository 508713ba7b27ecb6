"""Ragged paged attention for TPUs: prefill chunks and decodes in one call, over a pool that holds their keys already.

Memory. A page is [page_size, kv_heads * slab] in HBM, so one DMA brings it for all heads, and a head is a slice of
whole lanes. A slab is a head's key, its value, and padding to 128 lanes. Heads of 64 therefore share a register:
their queries are padded with zeros, and their output is the upper half of the product. Queries are
[kv_heads, tokens * group, lanes]: the heads that share a KV head are the rows of one matmul. Page tables lie in SMEM.

Loops. The grid goes over aligned tiles of the flat token axis, then over the sequences in a tile, then over a
sequence's blocks of pages up to the tile's last position. Blocks are double-buffered, across sequences and tiles as
well. A decode computes on the smallest aligned window of rows that holds it, a prefill on the whole tile. The
softmax is online, with its state in float32.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int32

from tpu_serve.chips import LANES, MIB, Chip
from tpu_serve.pallas_kernels.ragged import RaggedBatch, pad_rows, round_up

TILE_ROWS = 512
BLOCK_TOKENS = 512
BLOCK_BYTES = 4 * MIB
ROW_ALIGNMENT = 16
MASKED = -1e30  # finite, so that a row with nothing to see yields no NaN


@dataclass(frozen=True)
class _Shape:
    group: int  # query heads for each KV head
    tile_tokens: int
    window_tokens: int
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
    buffer: Any  # which of the two holds, or awaits, the next block
    maximum: Any
    total: Any
    weighted: Any


def paged_attention(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    pool: Float[Array, "layers pages page_size width"],
    layer: Int32[Array, ""],
    batch: RaggedBatch,
    *,
    scale: float,
    chip: Chip,
    interpret: bool,
) -> Float[Array, "tokens kv_heads group head_dim"]:
    tokens, kv_heads, group, head_dim = queries.shape
    _, _, page_size, width = pool.shape
    pages_per_sequence = batch.page_table.shape[1]
    lanes = head_dim if head_dim % LANES == 0 else width // kv_heads
    window_tokens = ROW_ALIGNMENT // math.gcd(group, ROW_ALIGNMENT)
    tile_tokens = round_up(min(max(TILE_ROWS // group, 1), tokens), window_tokens)
    tiles, tile_rows = pl.cdiv(tokens, tile_tokens), tile_tokens * group
    block_tokens = min(BLOCK_TOKENS, BLOCK_BYTES // (width * pool.dtype.itemsize), pages_per_sequence * page_size)
    block_tokens = round_up(block_tokens, page_size)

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
        page_table=batch.page_table.ravel(),
    )
    tile = pl.BlockSpec((kv_heads, tile_rows, lanes), lambda i, _: (0, i, 0))
    scratch = _Scratch(
        blocks=pltpu.VMEM((2, block_tokens, width), pool.dtype),
        semaphores=pltpu.SemaphoreType.DMA((2,)),
        buffer=pltpu.SMEM((1,), jnp.int32),
        maximum=pltpu.VMEM((kv_heads, tile_rows, 1), jnp.float32),
        total=pltpu.VMEM((kv_heads, tile_rows, 1), jnp.float32),
        weighted=pltpu.VMEM((kv_heads, tile_rows, lanes), jnp.float32),
    )
    out = pl.pallas_call(
        partial(_kernel, _Shape(group, tile_tokens, window_tokens, pages_per_sequence, scale)),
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
            dimension_semantics=("arbitrary",), vmem_limit_bytes=chip.vmem_bytes * 3 // 4
        ),
        interpret=interpret,
    )(lists, rows, pool)
    out = out if lanes == head_dim else out[..., head_dim : 2 * head_dim]
    return out.reshape(kv_heads, -1, group, head_dim).swapaxes(0, 1)[:tokens]


def _kernel(shape: _Shape, lists: _Lists, queries: Any, pool: Any, out: Any, scratch: _Scratch) -> None:
    tile = pl.program_id(0)
    tile_start = tile * shape.tile_tokens
    tile_end = tile_start + shape.tile_tokens
    block_tokens = scratch.blocks.shape[1]
    transfer = partial(_transfer_block, shape, lists, pool, scratch)

    @pl.when(tile == 0)
    def _() -> None:
        scratch.buffer[0] = 0
        transfer(0, 0, 0, wait=False)

    out[...] = jnp.zeros_like(out)

    @pl.loop(lists.first_sequence[tile], lists.end_sequence[tile])
    def _each_sequence(sequence: Array) -> None:
        length, query_end = lists.lengths[sequence], lists.query_offsets[sequence + 1]
        low = jnp.maximum(lists.query_offsets[sequence], tile_start) - tile_start
        high = jnp.minimum(query_end, tile_end) - tile_start
        tile_position = length - query_end + tile_start  # the position in this sequence of the tile's first token
        blocks = pl.cdiv(tile_position + high, block_tokens)
        successor = jnp.where(query_end > tile_end, sequence, sequence + 1)

        def next_block(block: Array) -> Array:
            """Starts to fetch the block after this one, and waits for this one."""
            buffer, last = scratch.buffer[0], block == blocks - 1
            scratch.buffer[0] = 1 - buffer

            @pl.when(~last | (successor < lists.header[1]))
            def _() -> None:
                transfer(jnp.where(last, successor, sequence), jnp.where(last, 0, block + 1), 1 - buffer, wait=False)

            transfer(sequence, block, buffer, wait=True)
            _clear_from(scratch.blocks, buffer, length - block * block_tokens)
            return buffer

        def attend(first_token: Array | int, tokens: int) -> None:
            first_row, count = first_token * shape.group, tokens * shape.group
            rows = pl.ds(first_row if isinstance(first_row, int) else pl.multiple_of(first_row, ROW_ALIGNMENT), count)
            for state, initial in ((scratch.maximum, MASKED), (scratch.total, 0), (scratch.weighted, 0)):
                state[:, :count] = jnp.full((state.shape[0], count, state.shape[2]), initial, jnp.float32)

            @pl.loop(0, blocks)
            def _each_block(block: Array) -> None:
                lead = block * block_tokens - (tile_position + first_token)
                _accumulate(shape, queries, rows, scratch, next_block(block), lead)

            result = scratch.weighted[:, :count] * (1 / scratch.total[:, :count])
            row = first_row + lax.broadcasted_iota(jnp.int32, result.shape, 1)
            ours = (row >= low * shape.group) & (row < high * shape.group)
            out[:, rows] = jnp.where(ours, result, out[:, rows].astype(jnp.float32)).astype(out.dtype)

        window_start = low & -shape.window_tokens
        lax.cond(
            high <= window_start + shape.window_tokens,
            lambda: attend(window_start, shape.window_tokens),
            lambda: attend(0, shape.tile_tokens),
        )


def _transfer_block(
    shape: _Shape, lists: _Lists, pool: Any, scratch: _Scratch, sequence: Any, block: Any, buffer: Any, *, wait: bool
) -> None:
    """Starts, or waits for, the DMA of each page of a block that holds tokens."""
    page_size = pool.shape[2]
    pages_per_block = scratch.blocks.shape[1] // page_size
    first = block * pages_per_block

    @pl.loop(0, jnp.minimum(pl.cdiv(lists.lengths[sequence], page_size) - first, pages_per_block))
    def _each_page(i: Array) -> None:
        page = lists.page_table[sequence * shape.pages_per_sequence + first + i]
        target = scratch.blocks.at[buffer, pl.ds(pl.multiple_of(i * page_size, page_size), page_size)]
        copy = pltpu.make_async_copy(pool.at[lists.header[0], page], target, scratch.semaphores.at[buffer])
        copy.wait() if wait else copy.start()


def _clear_from(blocks: Any, buffer: Array, first_unused: Array) -> None:
    """Rows past a sequence's end hold another's leftovers, and a weight of zero does not cancel a NaN."""

    @pl.when(first_unused < blocks.shape[1])
    def _() -> None:
        row = lax.broadcasted_iota(jnp.int32, blocks.shape[1:], 0)
        blocks[buffer] = jnp.where(row < first_unused, blocks[buffer], 0)


def _accumulate(shape: _Shape, queries: Any, rows: Any, scratch: _Scratch, buffer: Array, lead: Array) -> None:
    """Folds one block, whose first key lies `lead` positions after the first query, into the softmax's state."""
    kv_heads, _, lanes = queries.shape
    _, block_tokens, width = scratch.blocks.shape
    slab, count = width // kv_heads, rows.size
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else lax.Precision.DEFAULT
    dot = partial(lax.dot_general, precision=precision, preferred_element_type=jnp.float32)

    # A row's token is row // group; multiplying the other side spares the vector unit a division.
    row, key = (lax.broadcasted_iota(jnp.int32, (count, block_tokens), axis) for axis in (0, 1))
    visible = key * shape.group - row <= -lead * shape.group

    @pl.loop(0, kv_heads, unroll=count < LANES)  # few rows leave the units idle unless heads overlap
    def _each_head(head: Array) -> None:
        keys, values = (
            scratch.blocks[buffer, :, pl.ds(pl.multiple_of(head * slab + offset, LANES), lanes)].astype(queries.dtype)
            for offset in (0, slab - lanes)
        )
        scores = dot(queries[head, rows], keys, (((1,), (1,)), ((), ()))) * shape.scale
        scores = jnp.where(visible, scores, MASKED)
        previous = scratch.maximum[head, :count]
        maximum = jnp.maximum(previous, scores.max(axis=1, keepdims=True))
        weights, decay = jnp.exp(scores - maximum), jnp.exp(previous - maximum)
        scratch.maximum[head, :count] = maximum
        scratch.total[head, :count] = decay * scratch.total[head, :count] + weights.sum(axis=1, keepdims=True)
        update = dot(weights.astype(values.dtype), values, (((1,), (0,)), ((), ())))
        scratch.weighted[head, :count] = decay * scratch.weighted[head, :count] + update

"""Streams keys and values from the paged KV cache into VMEM, for the TPU's attention kernel.

Memory. The cache and the block table stay in HBM. A fetch is a run of one sequence's blocks, copied with one DMA per
block into one of two VMEM buffers, so that one fetch arrives while the kernel computes on the other. To start those
DMAs the scalar core needs the blocks' ids, so SMEM holds a ring of a few rows of the block table. SMEM use therefore
grows with the longest context, but not with the number of sequences times the context. A row arrives in pieces of 128
ids, and only as far as its sequence reaches, so a short sequence does not pay for a long context.

Loops. The kernel visits the sequences in order. Sequence i + 1's first fetch starts while sequence i is computed, so
its row must arrive before that. When the kernel reaches sequence i, it therefore waits for row i + 1, and requests row
i + 3 into the place of row i - 1. Each row has the time of two sequences to arrive.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int32

from tpu_serve.devices.chips import LANES
from tpu_serve.pallas_kernels.tpu.control import await_copies

RING_ROWS = 4  # a power of two
UNROLLED_BLOCKS = 4
LANE_BITS = LANES.bit_length() - 1

Index = Int32[Array, ""] | int


class StreamScratch(NamedTuple):
    """The memory that a `KVStream` keeps from one grid step to the next."""

    buffers: Any
    buffer_semaphores: Any
    pending: Any  # the buffer of the fetch that was started last, and the number of blocks in that fetch
    ring: Any
    ring_semaphores: Any


def stream_scratch(cache: Array, block_table: Array, fetch_tokens: int) -> StreamScratch:
    """Returns the scratch shapes to pass to `pallas_call`."""
    return StreamScratch(
        buffers=pltpu.VMEM((2, fetch_tokens, cache.shape[3]), cache.dtype),
        buffer_semaphores=pltpu.SemaphoreType.DMA((2,)),
        pending=pltpu.SMEM((2,), jnp.int32),
        ring=pltpu.SMEM((RING_ROWS, block_table.shape[2] // LANES, 1, LANES), jnp.int32),
        ring_semaphores=pltpu.SemaphoreType.DMA((RING_ROWS,)),
    )


class Fetch(NamedTuple):
    """A sequence's keys and values from `first_key` on, as many as fit a buffer, but none from `end_key` on."""

    sequence: Index
    first_key: Index
    end_key: Index


class KVStream(NamedTuple):
    """The attention kernel's DMAs. Call `begin` once, `enter` once per sequence, and `advance` once per fetch."""

    cache: Any
    block_table: Any
    layer: Index
    sequences: Index  # the number in use
    lengths: Any
    slots: Any
    scratch: StreamScratch

    def begin(self, end_key: Index) -> None:
        """Requests the first rows of the block table, and starts the first sequence's first fetch."""
        pl.loop(0, RING_ROWS - 1)(self._start_row)
        self._await_row(0)
        self._start_fetch(Fetch(0, 0, end_key), buffer=0)  # it is empty if no sequence is in use

    def enter(self, sequence: Index) -> None:
        """Moves the ring on to `sequence`. Afterwards, fetches can be started for it and for the next sequence."""
        self._start_row(sequence + RING_ROWS - 1)
        self._await_row(sequence + 1)

    def advance(self, has_next: Array, next_fetch: Callable[[], Fetch]) -> Any:
        """Starts the next fetch, if there is one. Then waits for the fetch before it, and returns its buffer."""
        buffer, blocks = self.scratch.pending[0], self.scratch.pending[1]
        pl.when(has_next)(lambda: self._start_fetch(next_fetch(), 1 - buffer))
        arrived = self.scratch.buffers.at[buffer]
        await_copies(arrived, self.cache.shape[2], blocks, self.scratch.buffer_semaphores.at[buffer])
        return arrived

    def _start_fetch(self, fetch: Fetch, buffer: Index) -> None:
        block_size, scratch = self.cache.shape[2], self.scratch
        fetch_tokens, first_block = scratch.buffers.shape[1], lax.div(fetch.first_key, block_size)
        blocks = lax.div(jnp.minimum(fetch.end_key - fetch.first_key, fetch_tokens) + block_size - 1, block_size)
        scratch.pending[0], scratch.pending[1] = buffer, blocks

        def start_blocks(count: int, first: Array) -> None:
            block_ids = [self._block_id(fetch.sequence, first_block + first + i) for i in range(count)]
            run = scratch.buffers.at[buffer, pl.ds(pl.multiple_of(first * block_size, block_size), count * block_size)]
            for i, block_id in enumerate(block_ids):
                source, target = self.cache.at[self.layer, block_id], run.at[pl.ds(i * block_size, block_size)]
                pltpu.make_async_copy(source, target, scratch.buffer_semaphores.at[buffer]).start()

        unrolled = min(UNROLLED_BLOCKS, pl.next_power_of_2(fetch_tokens // block_size + 1) // 2)
        pl.loop(0, blocks & -unrolled, step=unrolled)(partial(start_blocks, unrolled))
        pl.loop(blocks & -unrolled, blocks)(partial(start_blocks, 1))

    def _block_id(self, sequence: Index, block: Array) -> Array:
        return self.scratch.ring[sequence & (RING_ROWS - 1), block >> LANE_BITS, 0, block & (LANES - 1)]

    def _start_row(self, sequence: Index) -> None:
        self._each_row_copy(sequence, lambda copy: copy.start())

    def _await_row(self, sequence: Index) -> None:
        self._each_row_copy(sequence, lambda copy: copy.wait())

    def _each_row_copy(self, sequence: Index, action: Callable[[Any], None]) -> None:
        """Calls `action` with the DMA of each piece of a sequence's row. A sequence that is not in use has none."""
        ring_row, piece_tokens = sequence & (RING_ROWS - 1), LANES * self.cache.shape[2]

        @pl.when(sequence < self.sequences)
        def _if_in_use() -> None:
            @pl.loop(0, lax.div(self.lengths[sequence] + piece_tokens - 1, piece_tokens))
            def _each_piece(piece: Array) -> None:
                ids = pl.ds(pl.multiple_of(piece * LANES, LANES), LANES)
                source = self.block_table.at[self.slots[sequence], :, ids]
                target = self.scratch.ring.at[ring_row, piece]
                action(pltpu.make_async_copy(source, target, self.scratch.ring_semaphores.at[ring_row]))

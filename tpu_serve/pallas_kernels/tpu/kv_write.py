"""Writes a step's keys and values into the KV cache, in place, on TPUs.

Memory. The cache stays in HBM, aliased to the output. Each token is a row, but a DMA moves whole tiles of rows, so a
tile that gains tokens is read into VMEM, updated, and written back. One such update is a patch. A block that is being
written belongs to one sequence, so no two patches touch the same tile. The new rows lie in VMEM, one slice of lanes at
a time.

Loops. The grid goes over the slices of lanes. Within a slice, the patches go in waves: the kernel starts all of a
wave's reads, waits for them, and then updates each tile and starts its write. A step therefore costs two round trips
to HBM per wave, and not two per sequence.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int32

from tpu_serve.devices.chips import LANES, Chip
from tpu_serve.operands.ragged import BlockTable, RaggedBatch, pad_rows, round_up, tile_visits
from tpu_serve.operands.weight import reinterpret
from tpu_serve.pallas_kernels.tpu.control import await_copies

WAVE_PATCHES = 128
PATCH_FIELDS = 5


def tile_rows(dtype: Any) -> int:
    """Returns the number of cache rows in one patch. The block size must be a multiple of it."""
    return 32 if jnp.dtype(dtype).itemsize == 1 else 16


class Patches(NamedTuple):
    """The tiles of the cache that a step writes. Only the first `used` entries are meaningful."""

    fields: Int32[Array, " capacity*5"]  # flattened, because SMEM pads an array's last axis
    used: Int32[Array, ""]


def plan_patches(batch: RaggedBatch, block_table: BlockTable, tokens: int, block_size: int, dtype: Any) -> Patches:
    """Lists the tiles that the batch's new tokens fall into. The list is the same for every layer."""
    height = tile_rows(dtype)
    starts = batch.lengths - batch.query_counts
    capacity = min(tokens, tokens // height + 2 * len(starts))
    sequence, tile, count = tile_visits(starts, batch.lengths, height, capacity)
    position = tile * height
    fields = (
        block_table[batch.slots[sequence], 0, position // block_size],
        position % block_size,  # the tile's first row within that block
        batch.query_offsets[sequence] + position - starts[sequence],  # the token that would land on that row
        starts[sequence] - position,  # the start and the end of the new rows, counted from that row
        batch.lengths[sequence] - position,
    )
    return Patches(jnp.stack(fields, axis=1).ravel(), count)


def write_kv(
    rows: Float[Array, "tokens width"],
    cache: Float[Array, "layers blocks block_size width"],
    layer: Int32[Array, ""],
    patches: Patches,
    *,
    chip: Chip,
    interpret: bool,
) -> Float[Array, "layers blocks block_size width"]:
    """Returns the cache with `rows` written into `layer`, at the places that `plan_patches` listed."""
    (tokens, width), height = rows.shape, tile_rows(cache.dtype)
    padded_tokens = max(round_up(tokens, height), 2 * height)
    max_lanes = max(chip.vmem_bytes // 8 // (padded_tokens * rows.dtype.itemsize), LANES)
    lanes = max(lanes for lanes in range(LANES, min(width, max_lanes) + 1, LANES) if width % lanes == 0)
    return pl.pallas_call(
        _kernel,
        name="write_kv",
        out_shape=jax.ShapeDtypeStruct(cache.shape, cache.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(width // lanes,),
            in_specs=[pl.BlockSpec((padded_tokens, lanes), lambda i, *_: (0, i)), pl.BlockSpec(memory_space=pl.ANY)],
            out_specs=pl.BlockSpec(memory_space=pl.ANY),
            scratch_shapes=[
                pltpu.VMEM((min(WAVE_PATCHES, len(patches.fields) // PATCH_FIELDS), height, lanes), cache.dtype),
                pltpu.SemaphoreType.DMA(()),
            ],
        ),
        input_output_aliases={3: 0},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("arbitrary",), vmem_limit_bytes=chip.vmem_bytes * 3 // 4
        ),
        interpret=interpret,
    )(jnp.stack([layer, patches.used]), patches.fields, pad_rows(rows, padded_tokens), cache)


def _kernel(header: Any, patches: Any, rows_ref: Any, _cache_in: Any, cache: Any, tiles: Any, semaphore: Any) -> None:
    layer, count = header[0], header[1]
    wave_size, height, lanes = tiles.shape
    lane_slice = pl.ds(pl.multiple_of(pl.program_id(0) * lanes, LANES), lanes)

    bits = jnp.dtype(f"int{8 * tiles.dtype.itemsize}")  # every chip widens integers cheaply, unlike FP8

    def widen(narrow: Array) -> Array:
        return reinterpret(narrow, bits).astype(jnp.int32)

    def patch(i: Array) -> list[Array]:
        return [patches[PATCH_FIELDS * i + field] for field in range(PATCH_FIELDS)]

    def in_cache(i: Array) -> Any:
        block, row, *_ = patch(i)
        return cache.at[layer, block, pl.ds(pl.multiple_of(row, height), height), lane_slice]

    def patch_and_write(i: Array, buffer: Array) -> None:
        _, _, token, low, high = patch(i)
        # The new rows are not aligned to tiles, so load the two aligned tiles around them and rotate them into place.
        base = jnp.clip(token & -height, 0, rows_ref.shape[0] - 2 * height)
        window = widen(rows_ref[pl.ds(pl.multiple_of(base, height), 2 * height), :])
        new = pltpu.roll(window, (base - token) & (2 * height - 1), axis=0)[:height]
        row = lax.broadcasted_iota(jnp.int32, new.shape, 0)
        patched = jnp.where((row >= low) & (row < high), new, widen(tiles[buffer]))
        tiles[buffer] = reinterpret(patched.astype(bits), tiles.dtype)
        pltpu.make_async_copy(tiles.at[buffer], in_cache(i), semaphore).start()

    @pl.loop(0, count, step=wave_size)
    def _each_wave(first: Array) -> None:
        size = jnp.minimum(count - first, wave_size)

        @pl.loop(0, size)
        def _read(buffer: Array) -> None:
            pltpu.make_async_copy(in_cache(first + buffer), tiles.at[buffer], semaphore).start()

        await_copies(tiles, 1, size, semaphore)
        pl.loop(0, size)(lambda buffer: patch_and_write(first + buffer, buffer))
        await_copies(tiles, 1, size, semaphore)

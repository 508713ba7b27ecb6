"""The grouped matmul for TPUs.

Memory. The rows, sorted by group, and the whole stack of weights lie in HBM. The pipeline double-buffers into VMEM
a tile of rows [tile_rows, K] and a panel of one group's weights [K, tile_columns], still narrow. K is never split,
so nothing accumulates between grid steps, and a row's activation scale is found where it is used.

Loops. The grid is (panel, visit), where a visit is a group and a row tile that overlap. Its length is dynamic: a
group without rows has no visit and is never read. A block whose index does not change is not fetched again, so each
panel of a group is read once. Within a visit, MXU-wide strips of columns are widened, multiplied and scaled in
turn, so that the vector work on one strip overlaps the matmul of the next.

Scales. A block of whole lanes is multiplied on its own, and its product is scaled, so the weights stay exact. Narrower
blocks would leave the MXU mostly idle, so their weights are scaled first, and rounded to the activations' type.
"""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Float32, Int32, Shaped

from tpu_serve.chips import LANES, MIB, Chip
from tpu_serve.pallas_kernels.ragged import group_visits, pad_rows, round_up
from tpu_serve.weight import Weight, quantize_rows

PANEL_BYTES = 4 * MIB  # enough to hide a grid step, while the first fetch, which nothing hides, stays short
MIN_TILE_ROWS, MAX_TILE_ROWS = 32, 256


def grouped_matmul(
    x: Float[Array, "rows inputs"],
    weight: Weight,
    group_sizes: Int32[Array, " groups"],
    *,
    gated: bool,
    out_dtype: Any,
    rows_per_group: int,
    chip: Chip,
    interpret: bool,
) -> Float[Array, "rows outputs"]:
    rows, inputs = x.shape
    halves = 2 if gated else 1
    outputs = weight.outputs // halves
    tile_rows = min(max(pl.next_power_of_2(rows_per_group), MIN_TILE_ROWS), MAX_TILE_ROWS, round_up(rows, 16))
    tile_columns = _tile_columns(outputs, halves * weight.values.shape[2] * weight.values.dtype.itemsize, chip)
    row_tiles, panels = pl.cdiv(rows, tile_rows), pl.cdiv(outputs, tile_columns)

    offsets, visits = group_visits(group_sizes, tile_rows, row_tiles)

    def panel_of(array: Array, half: int) -> pl.BlockSpec:
        whole = array.shape[2:-1]
        return pl.BlockSpec(
            (None, None, *whole, tile_columns),
            lambda panel, visit, layer, _, group, __: (
                layer[0],
                group[visit],
                *[0] * len(whole),
                half * panels + panel,
            ),
        )

    operands = [array for array in (weight.values, weight.scales, weight.zeros) if array is not None]
    if not interpret:  # XLA would otherwise copy any stack that fits into VMEM, whole, for each layer
        operands = [pltpu.with_memory_space_constraint(array, pltpu.HBM) for array in operands]
    out = pl.pallas_call(
        partial(_kernel, quantize_activations=weight.scheme.quantize_activations, strip=chip.mxu_width),
        name="grouped_matmul",
        out_shape=jax.ShapeDtypeStruct((row_tiles * tile_rows, outputs), out_dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=4,
            grid=(panels, jnp.maximum(visits.used, 1)),  # the pipeline always fetches a first block
            in_specs=[
                pl.BlockSpec((tile_rows, inputs), lambda _, visit, *lists: (lists[-1][visit], 0)),
                [[panel_of(array, half) for array in operands] for half in range(halves)],
            ],
            out_specs=pl.BlockSpec((tile_rows, tile_columns), lambda panel, visit, *lists: (lists[-1][visit], panel)),
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=chip.vmem_bytes * 3 // 4
        ),
        interpret=interpret,
    )(
        jnp.reshape(jnp.asarray(weight.layer), 1),
        offsets,
        visits.span,
        visits.tile,
        pad_rows(x, row_tiles * tile_rows),
        [operands] * halves,
    )
    return out[:rows, : outputs - weight.padding]


def _tile_columns(outputs: int, column_bytes: int, chip: Chip) -> int:
    """The widest panel within the budget that divides the outputs, in whole MXU strips if there is one."""
    if outputs % LANES:
        raise ValueError(f"weights must be padded to a multiple of {LANES} outputs, not {outputs}")
    widest = min(outputs, max(PANEL_BYTES // column_bytes, chip.mxu_width), 2048)  # the strips are unrolled
    widths = [width for width in range(LANES, widest + 1, LANES) if outputs % width == 0]
    return max(widths, key=lambda width: (width == outputs, width % chip.mxu_width == 0, width))


def _kernel(
    _layer: Any,
    offsets: Any,
    group_of: Any,
    tile_of: Any,
    x_ref: Any,
    halves: list[list[Any]],
    out_ref: Any,
    *,
    quantize_activations: bool,
    strip: int,
) -> None:
    visit = pl.program_id(1)
    tile_rows, tile_columns = out_ref.shape
    first_row, group = tile_of[visit] * tile_rows, group_of[visit]

    x, row_scales = x_ref[...], None
    if quantize_activations:
        x, row_scales = quantize_rows(x, halves[0][0].dtype.name)

    def product(columns: slice, *refs: Any) -> Array:
        y = _product(x, columns, *refs)
        return y if row_scales is None else y * row_scales

    for start in range(0, tile_columns, strip):
        columns = slice(start, min(start + strip, tile_columns))
        y, *up = (product(columns, *half) for half in halves)
        if up:
            y = jax.nn.silu(y) * up[0]
        # Visits of one tile follow each other, so rows of earlier groups are still in the buffer.
        row = first_row + lax.broadcasted_iota(jnp.int32, y.shape, 0)
        ours = (row >= offsets[group]) & (row < offsets[group + 1])
        out_ref[:, columns] = jnp.where(ours, y, out_ref[:, columns].astype(jnp.float32)).astype(out_ref.dtype)


def _product(
    x: Shaped[Array, "rows inputs"], columns: slice, values_ref: Any, scales_ref: Any = None, zeros_ref: Any = None
) -> Float32[Array, "rows strip"]:
    blocks = 1 if scales_ref is None else scales_ref.shape[0]

    def part(index: int, parts: int, length: int) -> slice:
        return slice(index * length // parts, (index + 1) * length // parts)

    def values(index: int, parts: int, dtype: Any) -> Array:
        stored = values_ref[part(index, parts, values_ref.shape[0]), columns]
        return (pltpu.bitcast(stored, jnp.int4) if stored.dtype == jnp.int32 else stored).astype(dtype)

    if blocks > 1 and x.shape[1] // blocks % LANES:
        wide = values(0, 1, jnp.float32)
        wide = wide.reshape(blocks, -1, wide.shape[1])
        wide = wide if zeros_ref is None else wide - zeros_ref[:, :, columns]
        return _dot(x, (wide * scales_ref[:, :, columns]).reshape(x.shape[1], -1).astype(x.dtype))

    def of_block(block: int) -> Array:
        weights = values(block, blocks, x.dtype)
        if zeros_ref is not None:  # bfloat16 holds the difference of two bytes exactly
            weights -= zeros_ref[block, :, columns].astype(x.dtype)
        y = _dot(x[:, part(block, blocks, x.shape[1])], weights)
        return y if scales_ref is None else y * scales_ref[block, :, columns]

    return reduce(jnp.add, map(of_block, range(blocks)))


def _dot(x: Shaped[Array, "rows inputs"], weights: Shaped[Array, "inputs strip"]) -> Float32[Array, "rows strip"]:
    return jnp.dot(
        x,
        weights,
        preferred_element_type=jnp.int32 if x.dtype == jnp.int8 else jnp.float32,
        precision=lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT,
    ).astype(jnp.float32)

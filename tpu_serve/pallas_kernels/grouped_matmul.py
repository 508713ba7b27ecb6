"""The grouped matmul for TPUs.

Memory. The rows, sorted by group, and the whole stack of weights lie in HBM. The pipeline double-buffers into VMEM
a tile of rows [tile_rows, K] and a panel of one group's weights [K, tile_columns], still narrow. K is never split,
so nothing accumulates between grid steps, and a row's activation scale is found where it is used.

Loops. The grid is (panel, visit), where a visit is a group and a row tile that overlap. Its length is dynamic: a
group without rows has no visit and is never read. A block whose index does not change is not fetched again, so each
panel of a group is read once. Within a visit, MXU-wide strips of columns are widened, multiplied and scaled in
turn, so that the vector work on one strip overlaps the matmul of the next.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int32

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
    tile_columns = _tile_columns(outputs, halves * inputs * weight.values.dtype.itemsize, chip)
    row_tiles, panels = pl.cdiv(rows, tile_rows), pl.cdiv(outputs, tile_columns)

    offsets, visits = group_visits(group_sizes, tile_rows, row_tiles)

    def panel_of(array: Array, half: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, None, array.shape[2], tile_columns),
            lambda panel, visit, layer, _, group, __: (layer[0], group[visit], 0, half * panels + panel),
        )

    operands = [weight.values] if weight.scales is None else [weight.values, weight.scales]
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

    def product(columns: slice, values_ref: Any, scales_ref: Any = None) -> Array:
        y = jnp.dot(
            x,
            values_ref[:, columns].astype(x.dtype),
            preferred_element_type=jnp.int32 if x.dtype == jnp.int8 else jnp.float32,
            precision=lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT,
        ).astype(jnp.float32)
        y = y if scales_ref is None else y * scales_ref[:, columns]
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

"""The grouped matmul for TPUs, which multiplies each group of rows by that group's matrix.

Memory. The rows, sorted by group, and the whole stack of weights lie in HBM. Pallas's pipeline double-buffers two
things into VMEM: a tile of rows, [tile_rows, inputs], and a panel of one group's weights, [inputs, tile_columns], in
the type in which they are stored. The inputs are never split, so nothing accumulates between grid steps, and a row's
activation scale is computed in the step that uses it.

Loops. The grid is (panel, visit), where a visit is a group paired with a tile of rows that it overlaps. The number of
visits is dynamic: a group without rows has none, so its weights are never read. The pipeline does not fetch an operand
again while its index stays the same, so each panel of a group is read once.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int32

from tpu_serve.devices.chips import MIB, Chip
from tpu_serve.operands.epilogue import Epilogue
from tpu_serve.operands.ragged import group_visits, pad_rows, round_up
from tpu_serve.operands.weight import Weight
from tpu_serve.pallas_kernels.tpu.panels import multiply_in_strips, panel_columns, weight_arrays

# A panel is large enough to hide the overhead of a grid step, yet the first fetch, which nothing hides, stays short.
PANEL_BYTES = 4 * MIB
MIN_TILE_ROWS, MAX_TILE_ROWS = 32, 256


def grouped_matmul(
    x: Float[Array, "rows inputs"],
    weight: Weight,
    group_sizes: Int32[Array, " groups"],
    *,
    epilogue: Epilogue,
    out_dtype: Any,
    rows_per_group: int,
    chip: Chip,
    interpret: bool,
) -> Float[Array, "rows outputs"]:
    """Returns the epilogue of each row's products with its group's matrix. Rows after the last group are undefined.

    `rows_per_group` is the expected size of a group, and only tunes the tiles.
    """
    rows, inputs = x.shape
    projections = epilogue.projections
    outputs = weight.outputs // projections
    tile_rows = min(max(pl.next_power_of_2(rows_per_group), MIN_TILE_ROWS), MAX_TILE_ROWS, round_up(rows, 16))
    tile_columns = panel_columns(weight, projections, PANEL_BYTES, chip)
    row_tiles, panels = pl.cdiv(rows, tile_rows), pl.cdiv(outputs, tile_columns)

    offsets, visits = group_visits(group_sizes, tile_rows, row_tiles)

    def panel_spec(array: Array, projection: int) -> pl.BlockSpec:
        inner_axes = array.shape[2:-1]
        return pl.BlockSpec(
            (None, None, *inner_axes, tile_columns),
            lambda panel, visit, layer, _, group, __: (
                layer[0],
                group[visit],
                *[0] * len(inner_axes),
                projection * panels + panel,
            ),
        )

    operands = weight_arrays(weight, interpret)
    out = pl.pallas_call(
        partial(
            _kernel, epilogue=epilogue, quantize_activations=weight.scheme.quantize_activations, strip=chip.mxu_width
        ),
        name="grouped_matmul",
        out_shape=jax.ShapeDtypeStruct((row_tiles * tile_rows, outputs), out_dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=4,
            grid=(panels, jnp.maximum(visits.used, 1)),  # the pipeline always fetches for a first step
            in_specs=[
                pl.BlockSpec((tile_rows, inputs), lambda _, visit, *lists: (lists[-1][visit], 0)),
                [[panel_spec(array, projection) for array in operands] for projection in range(projections)],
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
        [operands] * projections,
    )
    return out[:rows, : outputs - weight.padding]


def _kernel(
    _layer: Any,
    offsets: Any,
    group_of: Any,
    tile_of: Any,
    x_ref: Any,
    projections: list[list[Any]],
    out_ref: Any,
    *,
    epilogue: Epilogue,
    quantize_activations: bool,
    strip: int,
) -> None:
    visit = pl.program_id(1)
    first_row, group = tile_of[visit] * out_ref.shape[0], group_of[visit]
    for columns, y in multiply_in_strips(x_ref[...], projections, epilogue, quantize_activations, strip):
        # A tile's visits are consecutive, so the results of earlier groups are still in the output buffer.
        row = first_row + lax.broadcasted_iota(jnp.int32, y.shape, 0)
        in_group = (row >= offsets[group]) & (row < offsets[group + 1])
        out_ref[:, columns] = jnp.where(in_group, y, out_ref[:, columns].astype(jnp.float32)).astype(out_ref.dtype)

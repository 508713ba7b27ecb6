"""The grouped matmul in XLA: a loop over the row tiles of the groups that are in use.

`lax.ragged_dot` is not used because, except on a TPU, it multiplies every row by every expert.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32, Shaped

from tpu_serve.backends.backend import Backend
from tpu_serve.backends.xla.layouts import as_stored
from tpu_serve.operands.epilogue import Epilogue
from tpu_serve.operands.ragged import group_visits, pad_rows, round_up
from tpu_serve.operands.weight import NIBBLES, Weight, reinterpret, round_rows


def grouped_matmul(
    _: Backend,
    x: Float[Array, "tokens inputs"],
    weight: Weight,
    group_sizes: Int32[Array, " groups"],
    *,
    sources: Int32[Array, " rows"] | None,
    epilogue: Epilogue,
    out_dtype: Any,
    rows_per_group: int,
) -> Float[Array, "rows outputs"]:
    x = x if sources is None else x[sources]
    rows = len(x)
    tile_rows = min(max(rows_per_group, 8), 512, rows)
    x = pad_rows(x, round_up(rows, tile_rows))
    offsets, visits = group_visits(group_sizes, tile_rows, len(x) // tile_rows)

    def visit(i: Array, out: Array) -> Array:
        group, first_row = visits.span[i], visits.tile[i] * tile_rows
        y = epilogue.apply(_product(lax.dynamic_slice_in_dim(x, first_row, tile_rows), weight, group))
        row = first_row + jnp.arange(tile_rows)[:, None]
        in_group = (row >= offsets[group]) & (row < offsets[group + 1])
        y = jnp.where(in_group, y, lax.dynamic_slice_in_dim(out, first_row, tile_rows))
        return lax.dynamic_update_slice_in_dim(out, y, first_row, axis=0)

    outputs = weight.outputs // epilogue.projections
    out = lax.fori_loop(0, visits.used, visit, jnp.zeros((len(x), outputs), jnp.float32))
    return out[:rows, : outputs - weight.padding].astype(out_dtype)


def _slice_values(weight: Weight, group: Int32[Array, ""]) -> Shaped[Array, "_ _"]:
    """Slices out one matrix in a way that keeps the TPU compiler from first copying the stack into another layout."""
    stack, (rows, columns) = weight.values, weight.values.shape[2:]
    if stack.dtype.itemsize == 2 and not rows % 16:  # for v7x it would retile these, unless they are two-dimensional
        first = (jnp.asarray(weight.layer) * weight.groups + group) * rows
        matrix = lax.dynamic_slice_in_dim(stack.reshape(-1, columns), first, rows)
    else:
        matrix = stack[weight.layer, group]
    return as_stored(matrix) if weight.blocks > 1 else matrix


def _product(x: Float[Array, "rows inputs"], weight: Weight, group: Int32[Array, ""]) -> Float[Array, "rows outputs"]:
    """Multiplies a tile of rows by one group's matrix, in float32."""

    def outputs_first(matrix: Array) -> Array:
        return matrix if weight.scheme.outputs_first else matrix.reshape(-1, weight.outputs).T

    def per_block(stack: Array) -> Array:
        matrix = stack[weight.layer, group]
        return outputs_first(as_stored(matrix) if weight.scheme.outputs_first and weight.blocks > 1 else matrix)

    values, row_scales = outputs_first(_slice_values(weight, group)), None
    if weight.scheme.dtype == "int4":
        values = (values[..., None] << (28 - 4 * jnp.arange(NIBBLES)) >> 28).reshape(len(values), -1)
    else:
        values = reinterpret(values, weight.scheme.dtype)
    if weight.scheme.quantize_activations:
        x, row_scales = round_rows(x, weight.scheme.dtype)
    values = values.astype(x.dtype).reshape(len(values), weight.blocks, -1)
    if weight.zeros is not None:
        values = (values - per_block(weight.zeros)[..., None]).astype(x.dtype)
    multiply = partial(
        jnp.einsum,
        precision=lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT,
        preferred_element_type=jnp.float32,
    )
    x = x.reshape(len(x), weight.blocks, -1)
    if weight.scales is None:
        y = multiply("mbk,nbk->mn", x, values)
    elif len(x) <= x.shape[2] or weight.blocks == 1:  # scale whichever is smaller: the blocks' products, or the weights
        y = (multiply("mbk,nbk->bmn", x, values) * per_block(weight.scales).T[:, None]).sum(0)
    else:
        y = multiply("mbk,nbk->mn", x.astype(jnp.float32), values * per_block(weight.scales)[..., None])
    return y if row_scales is None else y * row_scales

"""The matrix product, for experts and dense layers alike: a dense layer is a single group."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32, Shaped

from tpu_serve.backends.backend import Backend
from tpu_serve.backends.cpu import calls as cpu
from tpu_serve.operands.epilogue import IDENTITY, SWIGLU
from tpu_serve.operands.ragged import group_visits, pad_rows, round_up
from tpu_serve.operands.weight import NIBBLES, Weight, reinterpret, round_rows
from tpu_serve.ops.layouts import as_stored
from tpu_serve.pallas_kernels.tpu import grouped_matmul as tpu


def grouped_matmul(
    x: Float[Array, "tokens inputs"],
    weight: Weight,
    group_sizes: Int32[Array, " groups"],
    backend: Backend,
    *,
    sources: Int32[Array, " rows"] | None = None,
    gated: bool = False,
    out_dtype: Any = None,
    rows_per_group: int | None = None,
) -> Float[Array, "rows outputs"]:
    """Multiplies each run of rows by its group's matrix. Rows after the last group come out undefined, NaN included.

    The rows are `x[sources]`, or else `x` itself.
    If `gated`, a matrix's outputs are a gate and an up projection, and the result is `silu(gate) * up`.
    `rows_per_group` is the size that a group is expected to have; it only tunes the tiles.
    """
    out_dtype = out_dtype or x.dtype
    rows_per_group = rows_per_group or max(len(x if sources is None else sources) // weight.groups, 1)
    x = jnp.pad(x, ((0, 0), (0, weight.inputs - x.shape[1])))
    options: Any = {"epilogue": SWIGLU if gated else IDENTITY, "out_dtype": out_dtype, "rows_per_group": rows_per_group}
    if backend.kernels == "triton" and backend.card:
        from tpu_serve.pallas_kernels.gpu import grouped_matmul as gpu

        options |= {"sources": sources, "card": backend.card, "interpret": backend.interpret}
        return gpu.grouped_matmul(x, weight, group_sizes, **options)
    x = x if sources is None else x[sources]
    if backend.kernels == "pallas" and backend.chip:
        return tpu.grouped_matmul(x, weight, group_sizes, chip=backend.chip, interpret=backend.interpret, **options)
    if backend.kernels == "native":
        return cpu.grouped_matmul(x, weight, group_sizes, gated).astype(out_dtype)
    return _reference(x, weight, group_sizes, gated, out_dtype, rows_per_group)


def _reference(
    x: Float[Array, "rows inputs"],
    weight: Weight,
    group_sizes: Int32[Array, " groups"],
    gated: bool,
    out_dtype: Any,
    rows_per_group: int,
) -> Float[Array, "rows outputs"]:
    """A loop over the tiles of the groups in use. `lax.ragged_dot` multiplies by every expert, except on a TPU."""
    rows = len(x)
    tile_rows = min(max(rows_per_group, 8), 512, rows)
    x = pad_rows(x, round_up(rows, tile_rows))
    offsets, visits = group_visits(group_sizes, tile_rows, len(x) // tile_rows)

    def visit(i: Array, out: Array) -> Array:
        group, first_row = visits.span[i], visits.tile[i] * tile_rows
        y = _product(lax.dynamic_slice_in_dim(x, first_row, tile_rows), weight, group)
        if gated:
            gate, up = jnp.split(y, 2, axis=1)
            y = jax.nn.silu(gate) * up
        row = first_row + jnp.arange(tile_rows)[:, None]
        ours = (row >= offsets[group]) & (row < offsets[group + 1])
        y = jnp.where(ours, y, lax.dynamic_slice_in_dim(out, first_row, tile_rows))
        return lax.dynamic_update_slice_in_dim(out, y, first_row, axis=0)

    out = jnp.zeros((len(x), weight.outputs // (2 if gated else 1)), jnp.float32)
    return lax.fori_loop(0, visits.used, visit, out)[:rows].astype(out_dtype)


def _slice_values(weight: Weight, group: Int32[Array, ""]) -> Shaped[Array, "_ _"]:
    """One matrix, taken so that the TPU compiler does not first copy the whole stack into a layout that it prefers."""
    stack, (rows, columns) = weight.values, weight.values.shape[2:]
    if stack.dtype.itemsize == 2 and not rows % 16:  # for v7x it would retile these, unless they are two-dimensional
        first = (jnp.asarray(weight.layer) * weight.groups + group) * rows
        own = lax.dynamic_slice_in_dim(stack.reshape(-1, columns), first, rows)
    else:
        own = stack[weight.layer, group]
    return as_stored(own) if weight.blocks > 1 else own


def _product(x: Float[Array, "rows inputs"], weight: Weight, group: Int32[Array, ""]) -> Float[Array, "rows outputs"]:
    def by_output(own: Array) -> Array:
        return own if weight.scheme.outputs_first else own.reshape(-1, weight.outputs).T

    def matrix(stack: Array) -> Array:
        own = stack[weight.layer, group]
        return by_output(as_stored(own) if weight.scheme.outputs_first and weight.blocks > 1 else own)

    values, row_scales = by_output(_slice_values(weight, group)), None
    if weight.scheme.dtype == "int4":
        values = (values[..., None] << (28 - 4 * jnp.arange(NIBBLES)) >> 28).reshape(len(values), -1)
    else:
        values = reinterpret(values, weight.scheme.dtype)
    if weight.scheme.quantize_activations:
        x, row_scales = round_rows(x, weight.scheme.dtype)
    values = values.astype(x.dtype).reshape(len(values), weight.blocks, -1)
    if weight.zeros is not None:
        values = (values - matrix(weight.zeros)[..., None]).astype(x.dtype)
    multiply = partial(
        jnp.einsum,
        precision=lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT,
        preferred_element_type=jnp.float32,
    )
    x = x.reshape(len(x), weight.blocks, -1)
    if weight.scales is None:
        y = multiply("mbk,nbk->mn", x, values)
    elif len(x) <= x.shape[2] or weight.blocks == 1:  # scale whichever is smaller: the blocks' products, or the weights
        y = (multiply("mbk,nbk->bmn", x, values) * matrix(weight.scales).T[:, None]).sum(0)
    else:
        y = multiply("mbk,nbk->mn", x.astype(jnp.float32), values * matrix(weight.scales)[..., None])
    return y if row_scales is None else y * row_scales

"""Quantizes activations as `operands.weight.quantize_rows` does, in one GPU launch. XLA takes three.

The grid goes over the rows. A program loads its whole row, finds the largest magnitude, and stores the scaled row.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float, Float32, Shaped

from tpu_serve.operands.weight import LIMITS, SMALLEST_PEAK, reinterpret
from tpu_serve.pallas_kernels.gpu.tiles import load, store

# Adding this leaves the nearest integer in a float's lowest bits. Pallas cannot lower `round` to Triton.
ROUNDER = 1.5 * 2**23


def quantize_rows(
    x: Float[Array, "rows inputs"], dtype: str, *, interpret: bool
) -> tuple[Shaped[Array, "rows inputs"], Float32[Array, "rows 1"]]:
    """Returns the rows in `dtype`, and each row's scale."""
    return pl.pallas_call(
        _kernel,
        name="quantize_rows",
        out_shape=(jax.ShapeDtypeStruct(x.shape, dtype), jax.ShapeDtypeStruct((len(x), 1), jnp.float32)),
        grid=(len(x),),
        compiler_params=plt.CompilerParams(num_warps=4, num_stages=1),
        interpret=interpret,
    )(x)


def _kernel(x_ref: Any, out_ref: Any, scales_ref: Any) -> None:
    row, inputs = pl.ds(pl.program_id(0), 1), x_ref.shape[1]
    lanes = pl.next_power_of_2(inputs)
    tile, in_row = (row, pl.ds(jnp.int32(0), lanes)), jnp.arange(lanes) < inputs
    x, limit = load(x_ref.at[tile], in_row).astype(jnp.float32), LIMITS[out_ref.dtype.name]
    bits = reinterpret(jnp.abs(x), jnp.int32).max(axis=1, keepdims=True)  # a float maximum would drop a NaN
    largest = reinterpret(jnp.maximum(bits, int(np.float32(SMALLEST_PEAK).view(np.int32))), jnp.float32)
    scaled = jnp.clip(x * (limit / largest), -limit, limit)
    store(out_ref.at[tile], reinterpret(scaled + ROUNDER, jnp.int32) if out_ref.dtype == jnp.int8 else scaled, in_row)
    store(scales_ref.at[row, :], largest * (1 / limit))

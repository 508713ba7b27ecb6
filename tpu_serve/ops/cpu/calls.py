"""The native kernels as JAX calls. They take the whole stack or pool, and compute in float32."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32, Shaped

from tpu_serve.pallas_kernels.ragged import RaggedBatch
from tpu_serve.weight import Weight, quantize_rows


def grouped_matmul(
    x: Float[Array, "rows inputs"], weight: Weight, group_sizes: Int32[Array, " groups"], gated: bool
) -> Float32[Array, "rows outputs"]:
    absent = jnp.zeros(0, jnp.float32)
    row_scales = absent
    if weight.scheme.quantize_activations:
        x, row_scales = quantize_rows(x, weight.scheme.dtype)
    out = jax.ShapeDtypeStruct((len(x), weight.outputs // (2 if gated else 1)), jnp.float32)
    return jax.ffi.ffi_call("tpu_serve_grouped_matmul", out)(
        x.astype(jnp.int16 if x.dtype == jnp.int8 and weight.blocks == 1 else jnp.float32),
        row_scales,
        weight.values,
        absent if weight.scales is None else weight.scales,
        absent if weight.zeros is None else weight.zeros,
        jnp.asarray(weight.layer),
        group_sizes,
    )


def paged_attention(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    pool: Shaped[Array, "layers pages page_size width"],
    layer: Int32[Array, ""],
    batch: RaggedBatch,
    scale: float,
) -> Float32[Array, "tokens kv_heads group head_dim"]:
    out = jax.ShapeDtypeStruct(queries.shape, jnp.float32)
    return jax.ffi.ffi_call("tpu_serve_paged_attention", out)(
        queries.astype(jnp.float32), pool, layer, *batch, scale=np.float32(scale)
    )

"""The native kernels as JAX calls. They take the whole stack or pool, and sum in float32."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32, Shaped

from tpu_serve.backends.cpu import library
from tpu_serve.operands.ragged import RaggedBatch
from tpu_serve.operands.weight import Weight, quantize_rows, reinterpret


def grouped_matmul(
    x: Float[Array, "rows inputs"], weight: Weight, group_sizes: Int32[Array, " groups"], gated: bool
) -> Float32[Array, "rows outputs"]:
    absent = jnp.zeros(0, jnp.float32)
    row_scales = absent
    if weight.scheme.quantize_activations:
        x, row_scales = quantize_rows(x, weight.scheme.dtype)
    out = jax.ShapeDtypeStruct((len(x), weight.outputs // (2 if gated else 1)), jnp.float32)
    return jax.ffi.ffi_call("tpu_serve_grouped_matmul", out)(
        _as_multiplied(x, weight),
        row_scales,
        weight.values,
        absent if weight.scales is None else weight.scales,
        absent if weight.zeros is None else weight.zeros,
        jnp.asarray(weight.layer),
        group_sizes,
    )


def _as_multiplied(x: Shaped[Array, "rows inputs"], weight: Weight) -> Shaped[Array, "rows inputs"]:
    """In the fastest type that holds both the activations and the weights exactly."""
    if x.dtype == jnp.int8 and weight.blocks == 1:
        return x.astype(jnp.int16)
    is_narrow = weight.scheme.dtype != "float32" and (weight.scheme.dtype != "bfloat16" or weight.scales is None)
    step = library.bfloat16_step()
    if step and is_narrow and x.dtype != jnp.float32 and not weight.inputs // weight.blocks % step:
        return reinterpret(x.astype(jnp.bfloat16), jnp.uint16)
    return x.astype(jnp.float32)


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

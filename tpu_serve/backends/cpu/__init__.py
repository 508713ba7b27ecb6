"""The CPU back end: the C++ kernels in this folder, called through XLA's foreign function interface."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32, Shaped

from tpu_serve.backends import xla
from tpu_serve.backends.backend import Backend, Implementation
from tpu_serve.backends.cpu import library
from tpu_serve.operands.epilogue import SWIGLU, Epilogue
from tpu_serve.operands.kv_cache import KVCache
from tpu_serve.operands.ragged import BlockTable, RaggedBatch
from tpu_serve.operands.weight import Weight, quantize_rows, reinterpret


def _grouped_matmul(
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
    """The kernel applies SwiGLU itself when its output is half as wide as the weight. XLA applies other epilogues."""
    x = x if sources is None else x[sources]
    row_scales = absent = jnp.zeros(0, jnp.float32)
    if weight.scheme.quantize_activations:
        x, row_scales = quantize_rows(x, weight.scheme.dtype)
    is_fused = epilogue == SWIGLU
    out = jax.ShapeDtypeStruct((len(x), weight.outputs // (2 if is_fused else 1)), jnp.float32)
    y = jax.ffi.ffi_call("tpu_serve_grouped_matmul", out)(
        _in_fastest_type(x, weight),
        row_scales,
        weight.values,
        absent if weight.scales is None else weight.scales,
        absent if weight.zeros is None else weight.zeros,
        jnp.asarray(weight.layer),
        group_sizes,
    )
    return (y if is_fused else epilogue.apply(y)).astype(out_dtype)


def _in_fastest_type(x: Shaped[Array, "rows inputs"], weight: Weight) -> Shaped[Array, "rows inputs"]:
    """Converts the activations to the fastest type that holds both them and the weights exactly."""
    if x.dtype == jnp.int8 and weight.blocks == 1:
        return x.astype(jnp.int16)
    is_narrow = weight.scheme.dtype != "float32" and (weight.scheme.dtype != "bfloat16" or weight.scales is None)
    step = library.bfloat16_step()
    if step and is_narrow and x.dtype != jnp.float32 and not weight.inputs // weight.blocks % step:
        return reinterpret(x.astype(jnp.bfloat16), jnp.uint16)
    return x.astype(jnp.float32)


def _paged_attention(
    _: Backend,
    queries: Float[Array, "tokens kv_heads group head_dim"],
    cache: KVCache,
    layer: Int32[Array, ""],
    batch: RaggedBatch,
    block_table: BlockTable,
    *,
    scale: float,
) -> Float32[Array, "tokens kv_heads group head_dim"]:
    out = jax.ShapeDtypeStruct(queries.shape, jnp.float32)
    return jax.ffi.ffi_call("tpu_serve_paged_attention", out)(
        queries.astype(jnp.float32), cache, layer, *batch, block_table, scale=np.float32(scale)
    )


@dataclass(frozen=True)
class CpuBackend(Backend):
    implementations: tuple[Implementation, ...] = (
        Implementation("grouped_matmul", "native", _grouped_matmul),
        Implementation("paged_attention", "native", _paged_attention),
        *xla.IMPLEMENTATIONS,
    )

    def __str__(self) -> str:
        return "native CPU kernels"

"""The one form that every matrix takes on a device, whatever file it came from."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Float32, Int32, Shaped

FP8 = "float8_e4m3fn"
LIMITS = {"int8": 127.0, FP8: 448.0}
QUANTIZED_ON_LOAD = {"int8": "int8", "fp8": FP8}  # the type that each value of the `quantization` setting means
SMALLEST_PEAK = 1e-30  # of a row that is quantized, so that zeros have a scale
NIBBLES = 8  # int4 values lie in int32 words: this many neighbouring inputs in each, the first in the lowest bits


@dataclass(frozen=True)
class Scheme:
    dtype: str  # of the values, even where the buffer holds their bits in another type
    quantize_activations: bool = False  # to the same type, with a scale for each row
    outputs_first: bool = False  # matrices are [outputs, inputs], rather than [inputs, outputs]
    reason: str = field(default="", compare=False)  # why the loader chose this arithmetic, for the plan's report


# On a TPU, the axis of one keeps a few blocks from being padded to a tile, which XLA would avoid by copying the stack.
Blocks = Float32[Array, "layers groups blocks 1 outputs"] | Float32[Array, "layers groups outputs blocks"]


class Weight(struct.PyTreeNode):
    """A stack of matrices worth `(values - zeros) * scales`. `layer` selects one group: a layer's experts, or one.

    An output's inputs fall into equal blocks, with a scale and perhaps a zero point each. Kernels get the whole stack
    and the index, because slicing a layer out first would copy it.
    """

    values: Shaped[Array, "layers groups inputs outputs"] | Shaped[Array, "layers groups outputs inputs"]
    scales: Blocks | None
    zeros: Blocks | None
    scheme: Scheme = struct.field(pytree_node=False)
    layer: Int32[Array, ""] | None = None
    padding: int = struct.field(pytree_node=False, default=0)  # trailing outputs that only fill a tile

    @property
    def layers(self) -> int:
        return self.values.shape[0]

    @property
    def groups(self) -> int:
        return self.values.shape[1]

    @property
    def outputs(self) -> int:
        return self.values.shape[2 if self.scheme.outputs_first else 3]

    @property
    def inputs(self) -> int:
        """With any that only fill the last block."""
        return self.values.shape[3 if self.scheme.outputs_first else 2] * (
            NIBBLES if self.scheme.dtype == "int4" else 1
        )

    @property
    def blocks(self) -> int:
        return 1 if self.scales is None else self.scales.shape[3 if self.scheme.outputs_first else 2]


def weights_in(tree: Any) -> list[Weight]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Weight))
    return [leaf for leaf in leaves if isinstance(leaf, Weight)]


def select_layer(stack: Any, layer: Int32[Array, ""] | int) -> Any:
    """One layer of a tree of stacked layers. Vectors are sliced; matrices only remember the index."""
    index = jnp.asarray(layer, jnp.int32)
    return jax.tree.map(
        lambda leaf: leaf.replace(layer=index) if isinstance(leaf, Weight) else leaf[index],
        stack,
        is_leaf=lambda node: isinstance(node, Weight),
    )


def bits_dtype(dtype: str) -> str:
    """XLA:CPU widens a whole buffer of narrow floats to slice or update it, so there we hold their bits."""
    return {"bfloat16": "uint16", FP8: "uint8"}.get(dtype, dtype)


def reinterpret(array: Shaped[Array, "*shape"], dtype: Any) -> Shaped[Array, "*shape"]:
    return lax.bitcast_convert_type(array, jnp.dtype(dtype))


def quantize_rows(
    x: Float[Array, "rows inputs"], dtype: str
) -> tuple[Shaped[Array, "rows inputs"], Float32[Array, "rows 1"]]:
    """Symmetric quantization with a scale for each row."""
    limit = LIMITS[dtype]
    x = x.astype(jnp.float32)
    largest = jnp.maximum(jnp.abs(x).max(axis=1, keepdims=True), SMALLEST_PEAK)
    scaled = x * (limit / largest)
    return (jnp.round(scaled) if dtype == "int8" else scaled).astype(dtype), largest * (1 / limit)


def round_rows(
    x: Float[Array, "rows inputs"], dtype: str
) -> tuple[Float[Array, "rows inputs"], Float32[Array, "rows 1"]]:
    """`quantize_rows`, in bfloat16, which holds every 8-bit value exactly."""
    narrow, scales = quantize_rows(x, dtype)
    return lax.optimization_barrier(narrow).astype(jnp.bfloat16), scales  # or XLA:GPU may skip the rounding

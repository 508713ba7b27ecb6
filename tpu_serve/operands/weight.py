"""`Weight`, the one form that every matrix has on a device, whatever file format it came from."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Float32, Int32, PRNGKeyArray, Shaped

FP8 = "float8_e4m3fn"
LIMITS = {"int8": 127.0, FP8: 448.0}  # the largest magnitude that symmetric quantization uses
QUANTIZED_ON_LOAD = {"int8": "int8", "fp8": FP8}  # the type that each value of the `quantization` setting means
SMALLEST_PEAK = 1e-30  # a floor on a row's largest magnitude, so that a row of zeros still gets a scale
NIBBLES = 8  # an int32 word packs this many int4 values of neighbouring inputs, the first in the lowest bits
RANDOM_SPREAD = 8.0  # the range of random quantized values, which every narrow type can hold


@dataclass(frozen=True)
class Scheme:
    """How a weight's values are stored and multiplied."""

    dtype: str  # the type of the values, even where the buffer holds their bits as integers
    quantize_activations: bool = False  # W8A8: activations are quantized to `dtype`, with a scale per token
    outputs_first: bool = False  # matrices are [outputs, inputs] rather than [inputs, outputs]
    reason: str = field(default="", compare=False)  # why the loader chose this arithmetic, for the plan's report


# Without the axis of length 1, a TPU would pad a few blocks to a whole tile, or XLA would copy the stack to avoid that.
BlockScales = Float32[Array, "layers groups blocks 1 outputs"] | Float32[Array, "layers groups outputs blocks"]


class Weight(struct.PyTreeNode):
    """A stack of matrices whose real values are `(values - zeros) * scales`.

    The first axis is the layer, and the second is the group: an MoE layer has a group for each expert on the device,
    and a dense layer has one group. Each output's inputs fall into equal quantization blocks, with one scale and
    optionally one zero point per block. Kernels get the whole stack and the index `layer`, because slicing a layer out
    first would copy it.
    """

    values: Shaped[Array, "layers groups inputs outputs"] | Shaped[Array, "layers groups outputs inputs"]
    scales: BlockScales | None
    zeros: BlockScales | None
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
        """The number of inputs, including any padding that fills the last quantization block."""
        words = self.values.shape[3 if self.scheme.outputs_first else 2]
        return words * NIBBLES if self.scheme.dtype == "int4" else words

    @property
    def blocks(self) -> int:
        """The number of quantization blocks along the inputs."""
        return 1 if self.scales is None else self.scales.shape[3 if self.scheme.outputs_first else 2]

    def randomized(self, key: PRNGKeyArray, layers: int, groups: int, magnitude: float | None = None) -> "Weight":
        """Returns random matrices in this weight's format. By default they keep activations at about unit size."""
        keys, magnitude = jax.random.split(key, 3), magnitude or self.inputs**-0.5

        def uniform(index: int, like: Any, low: float, high: float) -> Any:
            return jax.random.uniform(keys[index], (layers, groups, *like.shape[2:]), minval=low, maxval=high)

        if self.scheme.dtype == "int4":
            values = jax.random.bits(keys[0], (layers, groups, *self.values.shape[2:]))
        else:
            spread = magnitude if self.scales is None else RANDOM_SPREAD
            values = uniform(0, self.values, -spread, spread).astype(self.scheme.dtype)
        return self.replace(
            values=reinterpret(values, self.values.dtype),
            scales=None if self.scales is None else uniform(1, self.scales, 0.5, 1.5) * (magnitude / RANDOM_SPREAD),
            zeros=None if self.zeros is None else uniform(2, self.zeros, -2, 2).round(),
        )


def weights_in(tree: Any) -> list[Weight]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Weight))
    return [leaf for leaf in leaves if isinstance(leaf, Weight)]


def select_layer(stack: Any, layer: Int32[Array, ""] | int) -> Any:
    """Returns one layer of a tree of stacked layers. Vectors are sliced, but a `Weight` only records the index."""
    index = jnp.asarray(layer, jnp.int32)
    return jax.tree.map(
        lambda leaf: leaf.replace(layer=index) if isinstance(leaf, Weight) else leaf[index],
        stack,
        is_leaf=lambda node: isinstance(node, Weight),
    )


def bits_dtype(dtype: str) -> str:
    """Returns the unsigned integer type that holds the bits of a narrow float. Other types stay as they are."""
    return {"bfloat16": "uint16", FP8: "uint8"}.get(dtype, dtype)


def reinterpret(array: Shaped[Array, "*shape"], dtype: Any) -> Shaped[Array, "*shape"]:
    return lax.bitcast_convert_type(array, jnp.dtype(dtype))


def quantize_rows(
    x: Float[Array, "rows inputs"], dtype: str
) -> tuple[Shaped[Array, "rows inputs"], Float32[Array, "rows 1"]]:
    """Quantizes symmetrically to an 8-bit type, and returns the values and a scale for each row."""
    limit = LIMITS[dtype]
    x = x.astype(jnp.float32)
    largest = jnp.maximum(jnp.abs(x).max(axis=1, keepdims=True), SMALLEST_PEAK)
    scaled = x * (limit / largest)
    return (jnp.round(scaled) if dtype == "int8" else scaled).astype(dtype), largest * (1 / limit)


def round_rows(
    x: Float[Array, "rows inputs"], dtype: str
) -> tuple[Float[Array, "rows inputs"], Float32[Array, "rows 1"]]:
    """Quantizes as `quantize_rows` does, but returns the values in bfloat16, which holds every 8-bit value exactly."""
    narrow, scales = quantize_rows(x, dtype)
    return lax.optimization_barrier(narrow).astype(jnp.bfloat16), scales  # without the barrier, XLA:GPU skips rounding

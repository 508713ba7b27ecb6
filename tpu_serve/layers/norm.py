"""RMSNorm and LayerNorm, computed in float32."""

from functools import partial

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Float32


class RmsNorm(struct.PyTreeNode):
    scale: Float32[Array, "*layers width"]
    epsilon: float = struct.field(pytree_node=False)

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        wide = x.astype(jnp.float32)
        square = lax.platform_dependent(wide * wide, cpu=_mean_by_halves, default=partial(jnp.mean, axis=-1))
        return (wide * lax.rsqrt(square[..., None] + self.epsilon) * self.scale).astype(x.dtype)


class LayerNorm(struct.PyTreeNode):
    scale: Float32[Array, "*layers width"]
    bias: Float32[Array, "*layers width"]
    epsilon: float = struct.field(pytree_node=False, default=1e-6)

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        wide = x.astype(jnp.float32)
        return (RmsNorm(self.scale, self.epsilon)(wide - wide.mean(axis=-1, keepdims=True)) + self.bias).astype(x.dtype)


def _mean_by_halves(x: Float32[Array, "*rows width"]) -> Float32[Array, "*rows"]:
    """Computes the mean of the last axis by pairwise additions in a fixed order.

    XLA:CPU orders a reduction by the size of the batch, so with `mean` a token's result would depend on its neighbours.
    """
    width = x.shape[-1]
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, (1 << (width - 1).bit_length()) - width)])
    while x.shape[-1] > 1:
        x = jnp.add(*jnp.split(x, 2, axis=-1))
    return x[..., 0] / width

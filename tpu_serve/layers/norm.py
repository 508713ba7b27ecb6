"""Normalization, in float32."""

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Float32


class RmsNorm(struct.PyTreeNode):
    scale: Float32[Array, "*layers width"]
    epsilon: float = struct.field(pytree_node=False)

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        wide = x.astype(jnp.float32)
        return (wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.epsilon) * self.scale).astype(
            x.dtype
        )


class LayerNorm(struct.PyTreeNode):
    scale: Float32[Array, "*layers width"]
    bias: Float32[Array, "*layers width"]
    epsilon: float = struct.field(pytree_node=False, default=1e-6)

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        wide = x.astype(jnp.float32)
        return (RmsNorm(self.scale, self.epsilon)(wide - wide.mean(axis=-1, keepdims=True)) + self.bias).astype(x.dtype)

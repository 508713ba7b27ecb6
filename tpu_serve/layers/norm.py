"""Root-mean-square normalization."""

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

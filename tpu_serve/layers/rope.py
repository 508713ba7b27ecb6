"""Rotary position embeddings, on the two halves of a head."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32


class Rotation(NamedTuple):
    cos: Float32[Array, "tokens 1 half"]
    sin: Float32[Array, "tokens 1 half"]

    def __call__(self, x: Float[Array, "tokens heads head_dim"]) -> Float[Array, "tokens heads head_dim"]:
        first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        rotated = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


@dataclass(frozen=True)
class Rope:
    theta: float
    head_dim: int

    def at(self, positions: Int32[Array, " tokens"]) -> Rotation:
        frequencies = self.theta ** -(np.arange(0, self.head_dim, 2) / self.head_dim)
        angles = positions.astype(jnp.float32)[:, None, None] * frequencies.astype(np.float32)
        return Rotation(jnp.cos(angles), jnp.sin(angles))

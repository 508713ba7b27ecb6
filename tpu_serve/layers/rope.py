"""Rotary position embeddings (RoPE) in the NeoX style, which pairs the two halves of a head's rotated features."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32


class Rotation(NamedTuple):
    """The angles for one step's tokens. Calling it rotates queries or keys."""

    cos: Float32[Array, "tokens 1 half"]
    sin: Float32[Array, "tokens 1 half"]

    def __call__(self, x: Float[Array, "tokens heads head_dim"]) -> Float[Array, "tokens heads head_dim"]:
        half = self.cos.shape[-1]
        first, second, rest = jnp.split(x.astype(jnp.float32), [half, 2 * half], axis=-1)
        rotated = [first * self.cos - second * self.sin, second * self.cos + first * self.sin, rest]
        return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    axes: tuple[int, ...] | None = None  # for M-RoPE, the coordinate of the position that each frequency uses

    def at(self, positions: Int32[Array, "tokens coordinates"]) -> Rotation:
        along = positions if self.axes is None else jnp.choose(np.array(self.axes), positions.T[..., None], mode="clip")
        angles = along.astype(jnp.float32)[:, None] * np.array(self.frequencies, np.float32)
        return Rotation(jnp.cos(angles) * self.amplitude, jnp.sin(angles) * self.amplitude)


def frequencies(theta: float, width: int) -> Float[np.ndarray, " half"]:
    return theta ** -(np.arange(0, width, 2) / width)

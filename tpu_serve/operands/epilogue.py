"""Epilogues: what a matmul does to its float32 accumulators before it stores them."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32


@dataclass(frozen=True)
class Epilogue:
    """An elementwise function that combines one or more projections of the same input.

    The weight holds the projections side by side along its outputs, all of one width, and the result has that width.
    The Pallas kernels call `function` on tiles, so it may use only elementwise operations that Pallas can lower.
    """

    name: str
    projections: int
    function: Callable[..., Float32[Array, "rows outputs"]]

    def apply(self, product: Float32[Array, "rows all_outputs"]) -> Float32[Array, "rows outputs"]:
        """Applies the function to a product with the whole weight."""
        return self.function(*jnp.split(product, self.projections, axis=1))


IDENTITY = Epilogue("identity", 1, lambda y: y)
SWIGLU = Epilogue("SwiGLU", 2, lambda gate, up: jax.nn.silu(gate) * up)

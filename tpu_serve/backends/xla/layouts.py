"""Keeps XLA from transposing a whole weight stack or KV cache to suit a matmul of one slice of it."""

from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Shaped

from tpu_serve.devices.chips import LANES


def as_stored(piece: Shaped[Array, "*shape"]) -> Shaped[Array, "*shape"]:
    """Pins a slice that was just taken from a large buffer to that buffer's layout."""
    *outer, rows, columns = range(piece.ndim)
    swapped = piece.shape[columns] % LANES and not piece.shape[rows] % LANES  # a TPU swaps them to avoid padding
    order = (*outer, columns, rows) if swapped else (*outer, rows, columns)
    return lax.platform_dependent(
        lax.optimization_barrier(piece),
        tpu=lambda x: with_layout_constraint(x, Layout(order)),
        cuda=lambda x: with_layout_constraint(x, Layout((*outer, rows, columns))),
        default=lambda x: x,
    )

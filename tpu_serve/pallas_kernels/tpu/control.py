"""Helpers that the TPU kernels share. Shapes are static and branches cost instructions, so they branch sparingly."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int32


def switch_on_size(needed: Int32[Array, ""], sizes: Sequence[int], action: Callable[[int], None]) -> None:
    """Calls `action` with the smallest of the ascending `sizes` that is at least `needed`, or else with the largest.

    `action` is compiled once for each size, so it can use the size in static shapes.
    """
    lax.switch(sum(jnp.int32(needed > size) for size in sizes[:-1]), [partial(action, size) for size in sizes])


def repeat(times: Int32[Array, ""] | int, action: Callable[[Any], None]) -> None:
    """Calls `action` with each index below `times`. A single call gets a constant, so its addresses are constants."""
    action(0) if isinstance(times, int) and times == 1 else pl.loop(0, times)(action)


def await_copies(buffer: Any, rows: int, count: Int32[Array, ""], semaphore: Any) -> None:
    """Waits for `count` DMAs that each copy as many bytes as `buffer[:rows]` holds.

    A DMA semaphore counts bytes, so one wait for each set bit of `count` is enough.
    """
    for bit in range((buffer.shape[0] // rows).bit_length()):
        same_size = buffer.at[: rows << bit]
        pl.when(count & 1 << bit != 0)(pltpu.make_async_copy(same_size, same_size, semaphore).wait)


def pin_to_hbm(array: Array, interpret: bool) -> Array:
    """Keeps a kernel's operand in HBM. Otherwise XLA may copy all of it into VMEM for each layer, if it fits."""
    return array if interpret else pltpu.with_memory_space_constraint(array, pltpu.HBM)

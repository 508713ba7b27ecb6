"""Planted mistakes, which show that the race detection in the other tests is able to fail."""

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.races import both_dma_modes, interpreter, run_checked

X = np.arange(2 * 8 * 128, dtype=np.float32).reshape(2, 8, 128)


def copy_through_vmem(mode, steps):
    """Copies `X` tile by tile. `steps` gives the order in which each tile's DMA is started, awaited and read."""

    def kernel(x, out, buffers, semaphores):
        for step in steps.split(", "):
            action, tile = step.split()[0], int(step.split()[1])
            if action == "read":
                out[tile] = buffers[tile]
            else:
                getattr(pltpu.make_async_copy(x.at[tile], buffers.at[tile], semaphores.at[tile]), action)()

    call = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(X.shape, X.dtype),
        in_specs=[pl.BlockSpec(memory_space=pl.ANY)],
        scratch_shapes=[pltpu.VMEM(X.shape, X.dtype), pltpu.SemaphoreType.DMA((2,))],
        interpret=interpreter(mode),
    )
    return run_checked(call, X)


@both_dma_modes
def test_correct_double_buffering_passes(mode):
    np.testing.assert_array_equal(copy_through_vmem(mode, "start 0, start 1, wait 0, read 0, wait 1, read 1"), X)


@both_dma_modes
def test_a_read_before_its_wait_fails_even_though_another_dma_was_awaited(mode):
    with pytest.raises(AssertionError, match="RACE DETECTED"):
        copy_through_vmem(mode, "start 0, start 1, wait 0, read 0, read 1, wait 1")


def test_a_dma_that_is_never_awaited_fails():
    with pytest.raises(AssertionError, match="non-zero count"):
        copy_through_vmem("eager", "start 0, start 1, wait 0, read 0")

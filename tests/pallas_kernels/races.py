"""Runs TPU kernels in Pallas's interpreter with race detection, and fails on whatever the interpreter reports."""

import io
import logging
from contextlib import redirect_stdout

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from tpu_serve.devices.chips import CHIPS

CHIP = CHIPS["v6e"]

# A DMA that runs at once exposes a buffer that is refilled too early, and leaves a count on its semaphore if it is
# never awaited. A DMA that runs only when it is awaited exposes a buffer that is read too early.
both_dma_modes = pytest.mark.parametrize("mode", ["eager", "on_wait"])


def interpreter(mode):
    """Returns a kernel's `interpret` argument. Fresh memory holds NaN, and a read out of bounds raises."""
    # Newer versions of JAX raise on a race by default, which would leave the interpreter unusable for later tests.
    report_only = dict(on_race="warn") if hasattr(pltpu.InterpretParams, "on_race") else {}
    return pltpu.InterpretParams(
        dma_execution_mode=mode,
        detect_races=True,
        uninitialized_memory="nan",
        out_of_bounds_reads="raise",
        # Each DMA gets a random entry of the vector clock, and a race may hide behind a DMA that has the same entry.
        # By default there is one entry for all of them.
        vector_clock_size=1024,
        **report_only,
    )


def run_checked(function, *arguments):
    """Returns the function's result, and fails if the interpreter reported a race or an unawaited DMA.

    The interpreter prints its findings or logs them, depending on the version of JAX.
    """
    np.random.seed(0)  # the interpreter takes the DMAs' clock entries from this generator
    report = io.StringIO()
    handler = logging.StreamHandler(report)
    handler.addFilter(lambda record: record.levelno >= logging.WARNING and "pallas" in record.pathname)
    logging.root.addHandler(handler)
    try:
        with redirect_stdout(report):
            result = jax.block_until_ready(function(*arguments))
            jax.effects_barrier()
    finally:
        logging.root.removeHandler(handler)
    assert not report.getvalue(), report.getvalue()[:2000]
    return result

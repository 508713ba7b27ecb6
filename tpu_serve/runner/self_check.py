"""The start-up self-check. Before any weight is loaded, each Pallas kernel is compared with its naive reference.

The model's operations supply the checks, which use random inputs of the model's own widths and formats.
"""

import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from tpu_serve.errors import ConfigError, first_line
from tpu_serve.ops.operation import Check, CheckSizes, Errors
from tpu_serve.runner.plan import Plan
from tpu_serve.sharding.mesh import AXIS, sharded, trace_on_mesh

logger = logging.getLogger(__name__)

TOLERANCE = 0.1  # for `relative_error`. Rounding to bfloat16 stays far below it, and a wrong row or scale exceeds it.


def check_kernels(plan: Plan) -> None:
    checks = checks_of(plan)
    run_checks(checks, next(device for stage in plan.stages for device in stage.mesh.local_devices))
    if checks:
        logger.info("The kernels match their references in all %d checks.", len(checks))


def checks_of(plan: Plan) -> list[Check]:
    """Returns the distinct checks of all the model's operations."""
    cache_rows = max(len(stage.layers) for stage in plan.stages) * plan.cache_size.tokens
    sizes = CheckSizes(plan.limits.tokens, plan.cache_size.block_size, plan.cache_size.max_model_len, cache_rows)
    checks = (check for operation in plan.operations for check in operation.checks(plan.backend, plan.config, sizes))
    return list({check.name: check for check in checks}.values())


def compile_check(check: Check, device: Any) -> jax.stages.Compiled:
    def seeded(seed: Array) -> Errors:
        return check.run(jax.random.key(seed, impl="rbg"))  # the hardware's generator compiles quickly

    mesh = Mesh(np.array([device]), (AXIS,))  # Pallas learns from the mesh which device it lowers for
    return trace_on_mesh(mesh, seeded, (sharded(mesh, (), jnp.int32),)).lower().compile()


def run_checks(checks: Sequence[Check], device: Any) -> None:
    """Compiles the checks in parallel and runs them in turn. Raises an error that names the first kernel to fail."""
    advice = "start with --kernels xla, which is slower, and please report this"
    threads = ThreadPoolExecutor(os.cpu_count())
    try:
        programs = [threads.submit(compile_check, check, device) for check in checks]
        wait(programs)
    finally:
        threads.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the remaining compiles
    for check, program in zip(checks, programs, strict=True):
        try:
            errors = jax.device_get(program.result()(np.int32(0)))
        except Exception as error:  # Pallas, Mosaic and XLA each raise their own kinds
            raise ConfigError(f"the check of {check.name} failed ({first_line(error)}); {advice}") from error
        for kernel, worst in errors.items():
            if not worst <= TOLERANCE:
                raise ConfigError(
                    f"the Pallas kernel {kernel} is wrong on {device.device_kind}: in the check of {check.name}, it "
                    f"differs from the reference by {worst:.2g}, where {TOLERANCE} is allowed; {advice}"
                )

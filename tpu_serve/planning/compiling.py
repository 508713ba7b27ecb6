"""Builds every program that start-up would, and reads the compiler's own account of their memory."""

import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
from tqdm.auto import tqdm

from tpu_serve.errors import ConfigError, first_line
from tpu_serve.planning.report import Compiled, Memory, fullest
from tpu_serve.runner.encoder import compile_encoder, encoder_inputs
from tpu_serve.runner.handoff import compile_relay, crosses_hosts
from tpu_serve.runner.plan import Plan
from tpu_serve.runner.self_check import trials
from tpu_serve.runner.step import compile_step, step_inputs
from tpu_serve.sharding.mesh import bytes_per_device

PALLAS_CALL = re.compile(r"%([a-z_]+)[.\w]* = .*custom_call_target=\"tpu_custom_call\"")


class _Program(NamedTuple):
    name: str
    compile: Callable[[], jax.stages.Compiled]
    stage: int | None = None  # whose weights it takes
    tower: bool = False  # or whose vision tower
    input_bytes: int = 0  # which count as scratch


def compile_all(plan: Plan, show_progress: bool) -> Compiled:
    return compile_programs(plan, _programs(plan), show_progress)


def compile_programs(plan: Plan, programs: Sequence[_Program], show_progress: bool) -> Compiled:
    started, kernels = time.monotonic(), set()
    weights: dict[tuple[int, bool], int] = {}
    states, scratch = [0] * len(plan.stages), [0] * len(plan.stages)
    for program in tqdm(programs, desc="Compiling", unit="program", disable=not show_progress):
        try:
            built = program.compile()
        except Exception as error:  # Pallas, Mosaic and XLA each raise their own kinds
            raise ConfigError(f"the compiler refuses {program.name}: {first_line(error)}") from error
        if (index := program.stage) is not None and (memory := built.memory_analysis()):
            kernels.update(PALLAS_CALL.findall(built.as_text() or ""))
            state = memory.alias_size_in_bytes
            weights[index, program.tower] = memory.argument_size_in_bytes - state - program.input_bytes
            states[index] = max(states[index], state)
            passing = memory.temp_size_in_bytes + memory.output_size_in_bytes - state + program.input_bytes
            scratch[index] = max(scratch[index], passing)

    def of_stage(index: int) -> Memory:
        buffers = Memory.of(plan.stages[index]).buffers  # the compiler has one figure for them and the cache
        own = sum(size for (stage, _), size in weights.items() if stage == index)
        return Memory(own, states[index] - buffers, buffers, scratch[index])

    stages = list(map(of_stage, range(len(plan.stages))))
    return Compiled(len(programs), round(time.monotonic() - started, 1), sorted(kernels), fullest(stages), stages)


def step_programs(plan: Plan, bucket: int) -> list[_Program]:
    programs = []
    for index, stage in enumerate(plan.stages):
        name, inputs = f"stage {index}'s step of {bucket} tokens", bytes_per_device(step_inputs(plan, stage, bucket))
        programs.append(_Program(name, partial(compile_step, plan, stage, bucket), index, False, inputs))
        if index and crosses_hosts(plan, index):
            programs.append(_Program(f"the handoff to {name}", partial(compile_relay, plan, index, bucket)))
    return programs


def encoder_programs(plan: Plan, bucket: int) -> list[_Program]:
    if not (imaging := plan.imaging):
        return []
    name, inputs = f"the encoder of {bucket} image tokens", bytes_per_device(encoder_inputs(plan, imaging, bucket))
    return [_Program(name, partial(compile_encoder, plan, imaging, bucket), len(plan.stages) - 1, True, inputs)]


def _programs(plan: Plan) -> list[_Program]:
    """The largest come first, as they are the likeliest to be refused."""
    device = plan.stages[0].mesh.devices[0]
    return [
        *(program for bucket in reversed(plan.limits.buckets) for program in step_programs(plan, bucket)),
        *(program for bucket in reversed(plan.image_buckets) for program in encoder_programs(plan, bucket)),
        *(_Program(f"the check of {trial.name}", partial(trial.compile, device)) for trial in trials(plan)),
    ]

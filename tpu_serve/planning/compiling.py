"""`plan --compile`: compiles every program that start-up would, and reads their memory use from the compiler."""

import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
from tqdm.auto import tqdm

from tpu_serve.errors import ConfigError, first_line
from tpu_serve.planning.memory import Memory, fullest
from tpu_serve.planning.report import Compiled
from tpu_serve.runner.handoff import compile_relay, crosses_hosts
from tpu_serve.runner.head import compile_prompt_logprobs, compile_sample, head_inputs
from tpu_serve.runner.plan import Plan
from tpu_serve.runner.self_check import checks_of, compile_check
from tpu_serve.runner.step import compile_step, step_inputs
from tpu_serve.sharding.mesh import bytes_per_device

TPU_CALL = re.compile(r'%([a-z_]+)[.\w]* = .*custom_call_target="tpu_custom_call"')
GPU_CALL = re.compile(r'custom_call_target="__gpu\$xla\.gpu\.triton".*, name = "([a-z_]+)"')


class _Program(NamedTuple):
    name: str
    compile: Callable[[], jax.stages.Compiled]
    stage: int | None = None  # the stage whose weights it takes
    part: Literal["layers", "head", "tower", "none", "check"] = "none"
    input_bytes: int = 0  # its arguments besides weights and state, which count as scratch


def compile_all(plan: Plan, show_progress: bool) -> Compiled:
    return compile_programs(plan, _programs(plan), show_progress)


def compile_programs(plan: Plan, programs: Sequence[_Program], show_progress: bool) -> Compiled:
    started = time.monotonic()
    kernels: set[str] = set()
    weights, states = ([Counter[str]() for _ in plan.stages] for _ in range(2))  # by part
    scratch = [0] * len(plan.stages)
    for program in tqdm(programs, desc="Compiling", unit="program", disable=not show_progress):
        try:
            built = program.compile()
        except Exception as error:  # Pallas, Mosaic and XLA each raise their own kinds
            raise ConfigError(f"the compiler refuses {program.name}: {first_line(error)}") from error
        if (index := program.stage) is not None and (memory := built.memory_analysis()):
            text = built.as_text() or ""
            kernels.update(TPU_CALL.findall(text), GPU_CALL.findall(text))
            state = memory.alias_size_in_bytes
            weights[index][program.part] = memory.argument_size_in_bytes - state - program.input_bytes
            states[index][program.part] = max(states[index][program.part], state)
            transient = memory.temp_size_in_bytes + memory.output_size_in_bytes - state + program.input_bytes
            scratch[index] = max(scratch[index], transient)

    def of_stage(index: int) -> Memory:
        buffers = Memory.of(plan.stages[index]).buffers  # the compiler has one figure for them and the cache
        return Memory(weights[index].total(), states[index].total() - buffers, buffers, scratch[index])

    stages, seconds = list(map(of_stage, range(len(plan.stages)))), round(time.monotonic() - started, 1)
    checks = sum(program.part == "check" for program in programs)
    return Compiled(len(programs) - checks, checks, seconds, sorted(kernels), fullest(stages), stages)


def step_programs(plan: Plan, bucket: int) -> list[_Program]:
    programs = []
    for index, stage in enumerate(plan.stages):
        name, inputs = f"stage {index}'s step of {bucket} tokens", bytes_per_device(step_inputs(plan, stage, bucket))
        programs.append(_Program(name, partial(compile_step, plan, stage, bucket), index, "layers", inputs))
        if index and crosses_hosts(plan, index):
            programs.append(_Program(f"the handoff to {name}", partial(compile_relay, plan, index, bucket)))
    return programs


def head_programs(plan: Plan) -> list[_Program]:
    """Returns the sampling programs, largest first, and then the one for prompt logprobs."""
    common: Any = {"stage": len(plan.stages) - 1, "part": "head", "input_bytes": bytes_per_device(head_inputs(plan))}
    sizes = reversed(plan.limits.sample_buckets)
    samplers = [_Program(f"the sampler of {n} tokens", partial(compile_sample, plan, n), **common) for n in sizes]
    return [*samplers, _Program("the program for prompt logprobs", partial(compile_prompt_logprobs, plan), **common)]


def encoder_programs(plan: Plan, bucket: int) -> list[_Program]:
    if not (images := plan.image_config):
        return []
    stage = plan.stages[-1]
    encoder = partial(images.compile_encoder, stage.weights.vision, stage.mesh, plan.backend, plan.dtype, bucket)
    inputs = bytes_per_device(images.encoder_inputs(stage.mesh, bucket))
    return [_Program(f"the encoder of {bucket} image tokens", encoder, len(plan.stages) - 1, "tower", inputs)]


def _programs(plan: Plan) -> list[_Program]:
    """Lists all the programs. The largest come first, since they are the most likely to be refused."""
    device = plan.stages[0].mesh.devices[0]
    return [
        *(program for bucket in reversed(plan.limits.buckets) for program in step_programs(plan, bucket)),
        *head_programs(plan),
        *(program for bucket in reversed(plan.image_buckets) for program in encoder_programs(plan, bucket)),
        *(
            _Program(f"the check of {check.name}", partial(compile_check, check, device), part="check")
            for check in checks_of(plan)
        ),
    ]

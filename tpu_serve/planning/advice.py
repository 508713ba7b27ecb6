"""Proposes a layout, says why a plan does not fit, and finds the nearest settings that do. Each is tried first."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from tpu_serve.devices.hardware import Hardware
from tpu_serve.errors import ConfigError
from tpu_serve.planning.budget import pool_budget, scarcity, usable_bytes
from tpu_serve.planning.planner import Planner
from tpu_serve.planning.report import Memory, in_units
from tpu_serve.runner.capacity import even_partition
from tpu_serve.runner.plan import Plan

Changes = dict[str, Any]  # of settings, and perhaps of the target

MOST_UTILIZATION = 0.95
MOST_MOVES = 8
USEFUL_CONTEXT = 2048  # advice that leaves less is none, unless less was asked for


def fitting_plan(planner: Planner, hardware: Hardware) -> Plan:
    plan = planner.plan(hardware)
    if not plan.fits:
        each = (" and ".join(f"{k}={v!r}" for k, v in changes.items()) for changes in alternatives(planner, plan))
        cure = ", or with ".join(each)
        raise ConfigError(
            f"{shortfall(plan)}; " + (f"it would fit with {cure}" if cure else "it needs more devices, or fewer bits")
        )
    return plan


def propose(planner: Planner, hardware: Hardware) -> Plan:
    """The widest stages that hold the model's whole context, or else the layout that comes nearest."""
    config, tried = planner.config, []
    if "pipeline_parallel_size" in config.model_fields_set:
        return planner.plan(hardware, tensor_parallel_size=max(hardware.count // config.pipeline_parallel_size, 1))
    for layout in _layouts(planner, hardware):
        tried.append(plan := planner.plan(hardware, **layout))
        if plan.fits and plan.cache_size.max_model_len == (config.max_model_len or plan.family.context_length):
            return plan
    return max(tried, key=lambda plan: plan.room) if tried else planner.plan(hardware)


def shortfall(plan: Plan) -> str:
    rooms = _rooms(plan)
    index = rooms.index(min(rooms))
    stage, config = plan.stages[index], plan.config
    memory, usable = Memory.of(stage), usable_bytes(config, plan.hardware)
    where = "each device"
    if len(plan.stages) > 1:
        where += f" of stage {index} (layers {stage.layers.start} to {stage.layers.stop - 1})"
    if usable is None or (config.kv_cache_memory_bytes and plan.room >= 0):
        budget = pool_budget(config, plan.hardware, stage)
        return f"one sequence needs {in_units(memory.kv_cache)} of KV cache on {where}, but has {in_units(budget)}"
    cache, cause = config.kv_cache_memory_bytes or memory.kv_cache, scarcity(config, plan.hardware)
    return (
        f"{where} would hold {in_units(memory.weights)} of weights, {in_units(cache)} of KV cache and "
        f"{in_units(memory.buffers + memory.scratch)} of buffers and scratch, but may use {in_units(usable)}"
    ) + (f", as {cause}" if cause else "")


def alternatives(planner: Planner, plan: Plan, larger: Sequence[Hardware] = ()) -> list[Changes]:
    """Of each kind of change, the least that makes the plan fit."""
    config, hardware = plan.config, plan.hardware

    def fits(changes: Changes, hardware: Hardware = hardware) -> bool:
        with suppress(ConfigError):
            other = planner.plan(hardware, **_layout_of(plan) | changes)
            useful = min(config.max_model_len or USEFUL_CONTEXT, USEFUL_CONTEXT, plan.family.context_length)
            return other.fits and ("max_model_len" in changes or other.cache_size.max_model_len >= useful)
        return False

    def news(changes: Changes) -> Changes:
        """A layout is given whole, since the present one may be a proposal that the user never typed."""
        always = {"tensor_parallel_size", *(["pipeline_parallel_size"] * (len(plan.stages) > 1))}
        return {name: value for name, value in changes.items() if name in always or value != getattr(config, name)}

    shorter = plan.room - plan.room % plan.cache_size.block_size
    kinds: list[Iterable[Changes]] = [[{"max_model_len": shorter}] if shorter > 1 else []]
    if config.kv_cache_memory_bytes or hardware.memory is None:
        needed = max(Memory.of(stage).kv_cache for stage in plan.stages)
        kinds.append([{"kv_cache_memory_bytes": None}, {"kv_cache_memory_bytes": needed}])
    if hardware.memory:
        kinds.append(chain(_partitions(planner, plan), _layouts(planner, hardware)))
        kinds.append([{"gpu_memory_utilization": MOST_UTILIZATION}])
        if config.max_num_batched_tokens:
            kinds.append({"max_num_batched_tokens": size} for size in reversed(plan.limits.buckets[:-1]) if size >= 256)
    found = [news(first) for kind in kinds if (first := next(filter(fits, kind), None))]

    def on_least(slices: Sequence[Hardware], extra: Changes) -> list[Changes]:
        for other in slices:
            for changes in ({}, *_layouts(planner, other)) if other is hardware else _layouts(planner, other):
                if fits(changes | extra, other):
                    return [({} if other is hardware else {"target": other.name}) | news(changes | extra)]
        return []

    if hardware.memory and not (planner.quantization or config.quantization):
        found += on_least([hardware, *larger], {"quantization": "int8"})  # it is more accurate than FP8
    found += on_least(larger, {})

    def adds_to(changes: Changes, other: Changes) -> bool:
        same_place = changes.get("target") == other.get("target")
        return same_place and len(changes) > len(other) and all(changes.get(k, ...) == v for k, v in other.items())

    return [changes for changes in found if not any(adds_to(changes, other) for other in found)]


def _layout_of(plan: Plan) -> Changes:
    """A proposal's is not in the planner's own settings."""
    return plan.config.model_dump(include={"tensor_parallel_size", "pipeline_parallel_size"})


def _rooms(plan: Plan) -> list[float]:
    """For each stage, its pool's budget as a multiple of the plan's pool."""
    return [pool_budget(plan.config, plan.hardware, stage) / Memory.of(stage).kv_cache for stage in plan.stages]


def _partitions(planner: Planner, plan: Plan) -> Iterator[Changes]:
    """The even one, and then those that move a layer from the tightest stage to the roomiest."""
    stages = len(plan.stages)
    partition = even_partition(plan.family.num_hidden_layers, stages)
    for _ in range(min(stages - 1, MOST_MOVES)):
        yield (changes := {"pipeline_partition": list(partition)})
        rooms = _rooms(planner.plan(plan.hardware, **_layout_of(plan) | changes))
        partition[rooms.index(min(rooms))] -= 1
        partition[rooms.index(max(rooms))] += 1
        if not all(partition):
            return
    if stages > 1:
        yield {"pipeline_partition": partition}


def _layouts(planner: Planner, hardware: Hardware) -> Iterator[Changes]:
    """Those that use every device, widest first. Past one device for each head, some would have no attention to do."""
    family = planner.family
    for size in range(min(hardware.count, family.num_attention_heads), 0, -1):
        stages, unused = divmod(hardware.count, size)
        if not unused and stages <= family.num_hidden_layers:
            yield {"tensor_parallel_size": size, "pipeline_parallel_size": stages, "pipeline_partition": None}

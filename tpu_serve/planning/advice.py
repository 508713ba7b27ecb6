"""Proposes a parallel layout, explains why a plan does not fit, and finds the nearest settings that do.

Every suggestion is planned before it is offered, so it is known to fit.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from tpu_serve.devices.hardware import Hardware
from tpu_serve.errors import ConfigError
from tpu_serve.planning.capacity import even_partition
from tpu_serve.planning.memory import Memory, cache_budget, format_bytes, usable_bytes, why_less_is_usable
from tpu_serve.planning.planner import Planner
from tpu_serve.runner.plan import Plan

Changes = dict[str, Any]  # new values of settings, and perhaps of "target"

MAX_UTILIZATION = 0.95
MAX_LAYER_MOVES = 8
USEFUL_CONTEXT = 2048  # a suggestion must leave at least this, unless the user asked for less


def fitting_plan(planner: Planner, hardware: Hardware) -> Plan:
    """Returns the plan for the settings as given, or raises an error that says what would fit."""
    plan = planner.plan(hardware)
    if not plan.fits:
        each = (" and ".join(f"{k}={v!r}" for k, v in changes.items()) for changes in alternatives(planner, plan))
        suggestions = ", or with ".join(each)
        raise ConfigError(
            f"{shortfall(plan)}; "
            + (f"it would fit with {suggestions}" if suggestions else "it needs more devices, or fewer bits")
        )
    return plan


def propose(planner: Planner, hardware: Hardware) -> Plan:
    """Picks the largest tensor parallel size that holds the whole context, or else the layout that comes nearest."""
    config, tried = planner.config, []
    if "pipeline_parallel_size" in config.model_fields_set:
        return planner.plan(hardware, tensor_parallel_size=max(hardware.count // config.pipeline_parallel_size, 1))
    for layout in _layouts(planner, hardware):
        tried.append(plan := planner.plan(hardware, **layout))
        if plan.fits and plan.cache_size.max_model_len == (config.max_model_len or plan.family.context_length):
            return plan
    return max(tried, key=lambda plan: plan.cacheable_tokens) if tried else planner.plan(hardware)


def shortfall(plan: Plan) -> str:
    """Explains why a plan does not fit, by the stage that is shortest of memory."""
    headroom = _headroom(plan)
    index = headroom.index(min(headroom))
    stage, config = plan.stages[index], plan.config
    memory, usable = Memory.of(stage), usable_bytes(config, plan.hardware)
    where = "each device"
    if len(plan.stages) > 1:
        where += f" of stage {index} (layers {stage.layers.start} to {stage.layers.stop - 1})"
    if usable is None or (config.kv_cache_memory_bytes and plan.cacheable_tokens >= 0):
        budget = cache_budget(stage, config, plan.hardware)
        return (
            f"one sequence needs {format_bytes(memory.kv_cache)} of KV cache on {where}, but has {format_bytes(budget)}"
        )
    cache, cause = config.kv_cache_memory_bytes or memory.kv_cache, why_less_is_usable(config, plan.hardware)
    return (
        f"{where} would hold {format_bytes(memory.weights)} of weights, {format_bytes(cache)} of KV cache and "
        f"{format_bytes(memory.buffers + memory.scratch)} of buffers and scratch, but may use {format_bytes(usable)}"
    ) + (f", as {cause}" if cause else "")


def alternatives(planner: Planner, plan: Plan, larger: Sequence[Hardware] = ()) -> list[Changes]:
    """Returns, for each kind of change, the smallest one that makes the plan fit. `larger` lists bigger targets."""
    config, hardware = plan.config, plan.hardware

    def fits(changes: Changes, hardware: Hardware = hardware) -> bool:
        with suppress(ConfigError):
            other = planner.plan(hardware, **_layout_of(plan) | changes)
            useful = min(config.max_model_len or USEFUL_CONTEXT, USEFUL_CONTEXT, plan.family.context_length)
            return other.fits and ("max_model_len" in changes or other.cache_size.max_model_len >= useful)
        return False

    def to_suggest(changes: Changes) -> Changes:
        """Drops the unchanged settings, but keeps the parallel sizes, which the user may never have typed."""
        always = {"tensor_parallel_size", *(["pipeline_parallel_size"] * (len(plan.stages) > 1))}
        return {name: value for name, value in changes.items() if name in always or value != getattr(config, name)}

    shorter = plan.cacheable_tokens - plan.cacheable_tokens % plan.cache_size.block_size
    kinds: list[Iterable[Changes]] = [[{"max_model_len": shorter}] if shorter > 1 else []]
    if config.kv_cache_memory_bytes or hardware.memory is None:
        needed = max(Memory.of(stage).kv_cache for stage in plan.stages)
        kinds.append([{"kv_cache_memory_bytes": None}, {"kv_cache_memory_bytes": needed}])
    if hardware.memory:
        kinds.append(chain(_partitions(planner, plan), _layouts(planner, hardware)))
        kinds.append([{"gpu_memory_utilization": MAX_UTILIZATION}])
        if config.max_num_batched_tokens:
            kinds.append({"max_num_batched_tokens": size} for size in reversed(plan.limits.buckets[:-1]) if size >= 256)
    found = [to_suggest(first) for kind in kinds if (first := next(filter(fits, kind), None))]

    def on_smallest(slices: Sequence[Hardware], extra: Changes) -> list[Changes]:
        """Returns the first of the targets, and its first layout, on which the plan fits with these changes."""
        for other in slices:
            for changes in ({}, *_layouts(planner, other)) if other is hardware else _layouts(planner, other):
                if fits(changes | extra, other):
                    return [({} if other is hardware else {"target": other.name}) | to_suggest(changes | extra)]
        return []

    if hardware.memory and not (planner.quantization or config.quantization):
        found += on_smallest([hardware, *larger], {"quantization": "int8"})  # it is more accurate than FP8
    found += on_smallest(larger, {})

    def adds_to(changes: Changes, other: Changes) -> bool:
        """Whether a suggestion is another one plus further changes, which makes it redundant."""
        same_place = changes.get("target") == other.get("target")
        return same_place and len(changes) > len(other) and all(changes.get(k, ...) == v for k, v in other.items())

    return [changes for changes in found if not any(adds_to(changes, other) for other in found)]


def _layout_of(plan: Plan) -> Changes:
    """Returns the plan's parallel sizes, which differ from the planner's settings when the layout was proposed."""
    return plan.config.model_dump(include={"tensor_parallel_size", "pipeline_parallel_size"})


def _headroom(plan: Plan) -> list[float]:
    """Returns each stage's cache budget, as a multiple of the caches that the plan gives it."""
    return [cache_budget(stage, plan.config, plan.hardware) / Memory.of(stage).kv_cache for stage in plan.stages]


def _partitions(planner: Planner, plan: Plan) -> Iterator[Changes]:
    """Yields the even partition, and then those that move one more layer from the fullest stage to the emptiest."""
    stages = len(plan.stages)
    partition = even_partition(plan.family.num_hidden_layers, stages)
    for _ in range(min(stages - 1, MAX_LAYER_MOVES)):
        yield (changes := {"pipeline_partition": list(partition)})
        headroom = _headroom(planner.plan(plan.hardware, **_layout_of(plan) | changes))
        partition[headroom.index(min(headroom))] -= 1
        partition[headroom.index(max(headroom))] += 1
        if not all(partition):
            return
    if stages > 1:
        yield {"pipeline_partition": partition}


def _layouts(planner: Planner, hardware: Hardware) -> Iterator[Changes]:
    """Yields the layouts that use every device, from the largest tensor parallel size down.

    That size is at most the number of heads, since beyond it some devices would have no attention to compute.
    """
    family = planner.family
    for size in range(min(hardware.count, family.num_attention_heads), 0, -1):
        stages, unused = divmod(hardware.count, size)
        if not unused and stages <= family.num_hidden_layers:
            yield {"tensor_parallel_size": size, "pipeline_parallel_size": stages, "pipeline_partition": None}

"""Upper bounds on tokens per second: a step takes at least as long as reading its bytes once, and as its FLOPs.

Collectives, sampling and the host cost nothing here, and routing is assumed to be even, so real figures are lower.
"""

from dataclasses import dataclass

from tpu_serve.devices.cards import Card
from tpu_serve.devices.chips import Chip
from tpu_serve.ops.operation import Workload
from tpu_serve.runner.plan import Plan
from tpu_serve.sharding.mesh import local_shards

CONTEXT_LENGTH = 1024


@dataclass(frozen=True)
class Bound:
    """A row of the plan's roofline table. Its fields are public."""

    workload: str
    tokens_per_second: int
    limited_by: str


def bounds(plan: Plan) -> list[Bound]:
    """Returns the bounds for one decode stream, for as many as fit, and for prefill, if the device is known."""
    device = plan.backend.card or plan.backend.chip
    if not device or not device.hbm_gb_per_second or plan.backend.interpret or not plan.fits:
        return []
    context, tokens = min(CONTEXT_LENGTH, plan.cache_size.max_model_len), plan.limits.tokens
    counts = sorted({1, min(plan.limits.sequences, plan.cache_size.tokens // context)})
    prefill = Workload(tokens, tokens / context, context / 2)
    return [
        *(decode_bound(plan, device, streams, context) for streams in counts),
        _bound(plan, device, f"prefill, prompts of {context} tokens", len(plan.stages), prefill),
    ]


def decode_bound(plan: Plan, device: Chip | Card, streams: int, context: int) -> Bound:
    name = f"decode, {streams} stream{'s' * (streams > 1)} at {context} tokens"
    steps = min(streams, len(plan.stages))
    return _bound(plan, device, name, steps, Workload(streams / steps, streams / steps, context))


def _bound(plan: Plan, device: Chip | Card, name: str, steps: int, step: Workload) -> Bound:
    """Bounds a pipeline with `steps` in flight. Each passes through every stage, and a stage runs one at a time."""
    costs = (local_shards(stage.weights).cost(step, plan.backend, plan.config) for stage in plan.stages)
    bandwidth, peak = device.hbm_gb_per_second * 1e9, device.bfloat16_teraflops * 1e12
    times = [(cost.bytes_read / bandwidth, cost.flops / peak) for cost in costs]
    reading, multiplying = max(times, key=max)  # in the slowest stage
    seconds = max(sum(map(max, times)), steps * max(reading, multiplying))
    return Bound(
        name, round(steps * step.tokens / seconds), "memory bandwidth" if reading > multiplying else "arithmetic"
    )

"""Bounds on tokens a second: a step takes at least as long as reading its bytes once, and as doing its products.

Collectives, sampling and the host are free here, and routing is even, so real figures are lower.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from tpu_serve.devices.cards import Card
from tpu_serve.devices.chips import Chip
from tpu_serve.layers.decoder import Block
from tpu_serve.layers.feed_forward import Moe
from tpu_serve.operands.weight import weights_in
from tpu_serve.runner.plan import Plan, Stage
from tpu_serve.sharding.mesh import bytes_per_device, local_part

CONTEXT = 1024


@dataclass(frozen=True)
class Bound:
    workload: str
    tokens_per_second: int
    limited_by: str


class _Cost(NamedTuple):
    """In seconds."""

    reading: float
    multiplying: float


def bounds(plan: Plan) -> list[Bound]:
    device = plan.backend.card or plan.backend.chip
    if not device or not device.hbm_gb_per_second or plan.backend.interpret or not plan.fits:
        return []
    context, tokens = min(CONTEXT, plan.cache_size.max_model_len), plan.limits.tokens
    counts = sorted({1, min(plan.limits.sequences, plan.cache_size.tokens // context)})
    workload = f"prefill, prompts of {context} tokens"
    return [
        *(decode_bound(plan, device, streams, context) for streams in counts),
        _bound(plan, device, workload, len(plan.stages), tokens, tokens / context, context / 2),
    ]


def decode_bound(plan: Plan, device: Chip | Card, streams: int, context: int) -> Bound:
    workload = f"decode, {streams} stream{'s' * (streams > 1)} at {context} tokens"
    steps = min(streams, len(plan.stages))
    return _bound(plan, device, workload, steps, streams / steps, streams / steps, context)


def _bound(
    plan: Plan, device: Chip | Card, workload: str, steps: int, tokens: float, sequences: float, seen: float
) -> Bound:
    """For `steps` in flight. Each passes through every stage, and a stage does one at a time."""
    costs = [_cost(plan, stage, device, tokens, sequences, seen) for stage in plan.stages]
    slowest = max(costs, key=max)
    seconds = max(sum(map(max, costs)), steps * max(slowest))
    limit = "memory bandwidth" if slowest.reading > slowest.multiplying else "arithmetic"
    return Bound(workload, round(steps * tokens / seconds), limit)


def _cost(plan: Plan, stage: Stage, device: Chip | Card, tokens: float, sequences: float, seen: float) -> _Cost:
    """Of a step on one device, where each token attends to `seen` others."""
    family, peak = plan.family, device.bfloat16_teraflops * 1e12
    read = sequences * seen * bytes_per_device(stage.state.pool) / plan.cache_size.tokens
    multiplying = 4 * tokens * seen * len(stage.layers) * family.num_attention_heads * family.head_size / peak
    multiplying /= stage.mesh.size
    for part, rows in (*((stack, tokens) for stack in stage.weights.blocks), (stage.weights.head, sequences)):
        moe = part.feed_forward if isinstance(part, Block) and isinstance(part.feed_forward, Moe) else None
        for weight in weights_in(part):
            chance = moe.router.top_k / moe.experts if moe and any(weight is w for w in (moe.gate_up, moe.down)) else 1
            read += bytes_per_device(weight) * (1 - (1 - chance) ** rows)
            own = jax.tree.map(local_part, weight)
            is_fast = own.scheme.quantize_activations and plan.backend.is_fast(own.scheme.dtype)
            products = rows * chance * own.layers * own.groups * own.inputs * own.outputs
            multiplying += 2 * products / (2 * peak if is_fast else peak)
    return _Cost(read / (device.hbm_gb_per_second * 1e9), multiplying)

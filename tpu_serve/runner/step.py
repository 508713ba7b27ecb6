"""The step: a pure function from a stage's layers, its cache and a batch to its next cache and its activations."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from tpu_serve.layers.decoder import Decoder, Seen
from tpu_serve.operands.ragged import pad_rows
from tpu_serve.operands.weight import reinterpret
from tpu_serve.runner.batch import AsksLayout, BatchLayout
from tpu_serve.runner.plan import Plan, Stage, State
from tpu_serve.runner.sampling import fill_in
from tpu_serve.sharding.mesh import map_over, sharded

Hidden = Float[Array, "tokens hidden"]


class Handover(NamedTuple):
    """From the last stage to the head. Its shapes are the same for every bucket."""

    hidden: Hidden
    asks: Int32[Array, " size"]
    routes: Int32[Array, "layers bucket top_k"] | None = None  # if they are wanted; they go to the host instead


def asks_layout(plan: Plan) -> AsksLayout:
    return AsksLayout(plan.limits.tokens, plan.limits.draws, plan.limits.draft_tokens)


def batch_layout(plan: Plan, bucket: int) -> BatchLayout:
    sequences = min(bucket, plan.limits.step_sequences)
    return BatchLayout(
        bucket, sequences, plan.cache_size.pages_per_sequence, bool(plan.image_config), asks_layout(plan)
    )


def step_inputs(plan: Plan, stage: Stage, bucket: int) -> tuple[Any, Any]:
    """The packed batch, and what the stage before yields. A stage that is alone gets its last tokens instead."""
    packed, sampler = sharded(stage.mesh, [batch_layout(plan, bucket).size], jnp.int32), stage.state.sampler
    if stage.layers.start:
        return packed, sharded(stage.mesh, (bucket, plan.family.hidden_size), plan.dtype)
    return packed, sampler and sampler.last_tokens


def compile_step(plan: Plan, stage: Stage, bucket: int) -> jax.stages.Compiled:
    return trace_step(plan, stage, bucket).lower().compile()


def trace_step(plan: Plan, stage: Stage, bucket: int) -> jax.stages.Traced:
    """Needs no weights, and no real devices. The last stage yields a `Handover`, and the others `Hidden`."""

    def step(weights: Decoder, state: State, packed: Array, earlier: Any) -> tuple[State, Handover | Hidden]:
        batch, seen = batch_layout(plan, bucket).unpack(packed), None
        if state.features is not None:
            seen = Seen(batch.is_image > 0, reinterpret(state.features[:, :bucket], plan.dtype))
        x = earlier if stage.layers.start else batch.tokens if earlier is None else fill_in(batch.tokens, earlier)
        x, pool, chosen = weights(x, state.pool, batch.ragged, batch.position_shifts, seen, plan.backend, plan.dtype)
        routes = jnp.concatenate(chosen) if plan.config.enable_return_routed_experts else None
        output = Handover(pad_rows(x, plan.limits.tokens), batch.asks, routes) if stage.weights.head else x
        return state._replace(pool=pool), output

    own = (stage.weights.replace(vision=None, head=None), stage.state._replace(sampler=None))
    return map_over(stage.mesh, step, (*own, *step_inputs(plan, stage, bucket)), donated=1)

"""The step program: a pure function from a stage's weights, its state and a batch to its next state and its output."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from tpu_serve.layers.decoder import BlockTables, Decoder, ImageEmbeddings
from tpu_serve.layers.feed_forward import Hidden
from tpu_serve.operands.ragged import pad_rows
from tpu_serve.operands.weight import reinterpret
from tpu_serve.runner.batch import Batch, BatchLayout, update_table
from tpu_serve.runner.plan import Plan, Stage, State
from tpu_serve.runner.sampling import fill_in_last_sampled
from tpu_serve.sharding.mesh import sharded, trace_on_mesh


class HeadInputs(NamedTuple):
    """What the last stage's step passes to the LM head's programs. Its shapes are the same for every bucket."""

    hidden: Hidden
    logits_metadata: Int32[Array, " size"]


class LastStageOutput(NamedTuple):
    head_inputs: HeadInputs
    routes: Int32[Array, "moe_layers bucket top_k"] | None  # only with enable_return_routed_experts


def step_inputs(plan: Plan, stage: Stage, bucket: int) -> tuple[Any, Any]:
    """Returns the abstract packed batch, and the step's other input.

    A later stage takes the previous stage's hidden states. A single stage takes each slot's last sampled token.
    """
    packed, sampler = sharded(stage.mesh, [BatchLayout(plan, bucket).size], jnp.int32), stage.state.sampler
    if stage.layers.start:
        return packed, sharded(stage.mesh, (bucket, plan.family.hidden_size), plan.dtype)
    return packed, sampler and sampler.last_tokens


def compile_step(plan: Plan, stage: Stage, bucket: int) -> jax.stages.Compiled:
    return trace_step(plan, stage, bucket).lower().compile()


def trace_step(plan: Plan, stage: Stage, bucket: int) -> jax.stages.Traced:
    """Traces one stage's step from the plan alone, with no weights and no real devices."""

    def step(weights: Decoder, state: State, packed: Array, previous: Any) -> tuple[State, LastStageOutput | Hidden]:
        batch: Batch = BatchLayout(plan, bucket).unpack(packed)
        entries = dict(zip(plan.cache_specs, batch.table_entries, strict=True))
        tables = BlockTables((spec, update_table(table, entries[spec])) for spec, table in state.block_tables.items())
        images = None
        if state.image_embeddings is not None and batch.is_image is not None:
            images = ImageEmbeddings(batch.is_image > 0, reinterpret(state.image_embeddings[:, :bucket], plan.dtype))
        if stage.layers.start:
            x = previous
        else:
            x = batch.tokens if previous is None else fill_in_last_sampled(batch.tokens, previous)

        x, caches, routes = weights(
            x, state.caches, batch.ragged, tables, batch.position_shifts, images, plan.backend, plan.dtype
        )

        state = state._replace(caches=caches, block_tables=tables)
        if not stage.weights.head:
            return state, x
        head_inputs = HeadInputs(pad_rows(x, plan.limits.tokens), batch.logits_metadata)
        return state, LastStageOutput(head_inputs, routes if plan.config.enable_return_routed_experts else None)

    weights, state = stage.weights.replace(vision=None, head=None), stage.state._replace(sampler=None)
    return trace_on_mesh(stage.mesh, step, (weights, state, *step_inputs(plan, stage, bucket)), donated=1)

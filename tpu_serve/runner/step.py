"""The step: a pure function from a stage's weights, its state and a batch to its next state and its output."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int32

from tpu_serve.layers.decoder import Decoder, Head, Seen
from tpu_serve.runner.batch import Batch, BatchLayout
from tpu_serve.runner.logprobs import Scores, score
from tpu_serve.runner.plan import Plan, Stage, State
from tpu_serve.runner.sampling import Draws, Sampler, sample
from tpu_serve.sharding.mesh import put_rows, sharded
from tpu_serve.weight import reinterpret

Hidden = Float[Array, "tokens hidden"]


class StepOutput(NamedTuple):
    tokens: Int32[Array, " sequences"]  # one for each draw
    token_scores: Scores
    target_scores: Scores


def batch_layout(plan: Plan, bucket: int) -> BatchLayout:
    sequences = min(bucket, plan.limits.step_sequences)
    return BatchLayout(bucket, sequences, plan.paging.pages_per_sequence, bool(plan.imaging))


def step_inputs(plan: Plan, stage: Stage, bucket: int) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct | None]:
    """The packed batch, and what the stage before yields."""
    hidden = sharded(stage.mesh, (bucket, plan.family.hidden_size), plan.dtype) if stage.layers.start else None
    return sharded(stage.mesh, [batch_layout(plan, bucket).size], jnp.int32), hidden


def compile_step(plan: Plan, stage: Stage, bucket: int) -> jax.stages.Compiled:
    """Needs no weights, and no real devices. The last stage yields a `StepOutput`, and the others `Hidden`."""
    arguments = (stage.weights.replace(vision=None), stage.state, *step_inputs(plan, stage, bucket))
    specs = jax.tree.map(lambda array: array.sharding.spec, arguments)

    def step(weights: Decoder, state: State, packed: Array, hidden: Hidden | None) -> tuple[State, StepOutput | Hidden]:
        batch, seen = batch_layout(plan, bucket).unpack(packed), None
        if state.features is not None:
            seen = Seen(batch.is_image > 0, reinterpret(state.features[:, :bucket], plan.dtype))
        x = batch.tokens if hidden is None else hidden
        x, pool = weights(x, state.pool, batch.ragged, batch.position_shifts, seen, plan.backend, plan.dtype)
        if not (weights.head and state.sampler):
            return state._replace(pool=pool), x
        sampler, output = _finish(plan, weights.head, state.sampler, batch, x)
        return state._replace(pool=pool, sampler=sampler), output

    # Kernels do not say how their results vary over the mesh, so JAX cannot check that.
    out_specs = (specs[1], PartitionSpec())
    mapped = jax.shard_map(step, mesh=stage.mesh, in_specs=specs, out_specs=out_specs, check_vma=False)
    return jax.jit(mapped, donate_argnums=1).lower(*arguments).compile()


def _finish(plan: Plan, head: Head, sampler: Sampler, batch: Batch, hidden: Hidden) -> tuple[Sampler, StepOutput]:
    def draw(in_use: Array, rows: Array, draws: Draws) -> tuple[Array, Scores]:
        logits = head(hidden[rows], in_use, plan.backend)
        tokens = sample(logits, draws, *sampler)
        wanted = draws.logprobs.max()
        return tokens, lax.cond(wanted > 0, lambda: score(logits, tokens, wanted - 1), partial(Scores.zeros, len(rows)))

    def score_targets(in_use: Array, rows: Array, targets: Array, top_counts: Array) -> Scores:
        return score(head(hidden[rows], in_use, plan.backend), targets, top_counts.max())

    in_chunks = partial(_in_chunks, plan.limits.logit_rows)
    sequences, tokens = len(batch.draw_rows), len(batch.tokens)
    empty = (jnp.zeros(sequences, jnp.int32), Scores.zeros(sequences))
    drawn, token_scores = in_chunks(draw, batch.draw_count, (batch.draw_rows, batch.draws), empty)
    targets = (batch.target_rows, batch.targets, batch.target_top_counts)
    target_scores = in_chunks(score_targets, batch.target_count, targets, Scores.zeros(tokens))
    sampler = sampler._replace(adjustments=sampler.adjustments.record(drawn, batch.draws))
    return sampler, StepOutput(drawn, token_scores, target_scores)


def _in_chunks(size: int, function: Callable[..., Any], count: Int32[Array, ""], inputs: Any, outputs: Any) -> Any:
    """Maps the first `count` rows of `inputs` into `outputs`. Logits are wide, so only a chunk exists at a time."""
    rows = len(inputs[0])
    size = min(size, rows)

    def run(i: Array, outputs: Any) -> Any:
        start = jnp.minimum(i * size, rows - size)
        chunk = jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, size), inputs)
        return put_rows(outputs, function(jnp.minimum(count - start, size), *chunk), start)

    return lax.fori_loop(0, -(-count // size), run, outputs)

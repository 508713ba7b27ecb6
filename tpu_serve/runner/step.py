"""The step: a pure function from weights, state and a batch to the next state and the sampled tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int32

from tpu_serve.layers.decoder import Decoder, Seen
from tpu_serve.runner.batch import Batch, BatchLayout
from tpu_serve.runner.logprobs import Scores, score
from tpu_serve.runner.plan import Plan, State
from tpu_serve.runner.sampling import Draws, sample
from tpu_serve.sharding.mesh import put_rows, sharded
from tpu_serve.weight import reinterpret


class StepOutput(NamedTuple):
    tokens: Int32[Array, " sequences"]  # one for each draw
    token_scores: Scores
    target_scores: Scores


def batch_layout(plan: Plan, bucket: int) -> BatchLayout:
    return BatchLayout(bucket, min(bucket, plan.limits.sequences), plan.paging.pages_per_sequence, bool(plan.imaging))


def compile_step(plan: Plan, bucket: int) -> jax.stages.Compiled:
    """Needs no weights, and no real devices."""
    layout = batch_layout(plan, bucket)
    arguments = (plan.weights.replace(vision=None), plan.state, sharded(plan.mesh, [layout.size], jnp.int32))
    specs = jax.tree.map(lambda array: array.sharding.spec, arguments)

    def step(weights: Decoder, state: State, packed: Int32[Array, " size"]) -> tuple[State, StepOutput]:
        return _step(plan, weights, state, layout.unpack(packed))

    # Kernels do not say how their results vary over the mesh, so JAX cannot check that.
    mapped = jax.shard_map(step, mesh=plan.mesh, in_specs=specs, out_specs=(specs[1], PartitionSpec()), check_vma=False)
    return jax.jit(mapped, donate_argnums=1).lower(*arguments).compile()


def _step(plan: Plan, weights: Decoder, state: State, batch: Batch) -> tuple[State, StepOutput]:
    seen = None
    if state.features is not None and batch.is_image is not None and batch.position_shifts is not None:
        features = reinterpret(state.features[:, : len(batch.tokens)], plan.dtype)
        seen = Seen(batch.is_image > 0, features, batch.position_shifts)
    hidden, pool = weights(batch.tokens, state.pool, batch.ragged, seen, plan.backend, plan.dtype)

    def draw(in_use: Array, rows: Array, draws: Draws) -> tuple[Array, Scores]:
        logits = weights.head(hidden[rows], in_use, plan.backend)
        tokens = sample(logits, draws, state.adjustments, state.masks)
        wanted = draws.logprobs.max()
        return tokens, lax.cond(wanted > 0, lambda: score(logits, tokens, wanted - 1), partial(Scores.zeros, len(rows)))

    def score_targets(in_use: Array, rows: Array, targets: Array, top_counts: Array) -> Scores:
        return score(weights.head(hidden[rows], in_use, plan.backend), targets, top_counts.max())

    in_chunks = partial(_in_chunks, plan.limits.logit_rows)
    sequences, tokens = len(batch.draw_rows), len(batch.tokens)
    empty = (jnp.zeros(sequences, jnp.int32), Scores.zeros(sequences))
    drawn, token_scores = in_chunks(draw, batch.draw_count, (batch.draw_rows, batch.draws), empty)
    targets = (batch.target_rows, batch.targets, batch.target_top_counts)
    target_scores = in_chunks(score_targets, batch.target_count, targets, Scores.zeros(tokens))
    state = state._replace(pool=pool, adjustments=state.adjustments.record(drawn, batch.draws))
    return state, StepOutput(drawn, token_scores, target_scores)


def _in_chunks(size: int, function: Callable[..., Any], count: Int32[Array, ""], inputs: Any, outputs: Any) -> Any:
    """Maps the first `count` rows of `inputs` into `outputs`. Logits are wide, so only a chunk exists at a time."""
    rows = len(inputs[0])
    size = min(size, rows)

    def run(i: Array, outputs: Any) -> Any:
        start = jnp.minimum(i * size, rows - size)
        chunk = jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, size), inputs)
        return put_rows(outputs, function(jnp.minimum(count - start, size), *chunk), start)

    return lax.fori_loop(0, -(-count // size), run, outputs)

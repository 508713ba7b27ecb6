"""The LM head's programs, which follow the last stage's step: one samples tokens, and one computes prompt logprobs.

Each takes as long to compile as a step does, so they are separate programs that all the buckets share.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from tpu_serve.layers.decoder import LmHead
from tpu_serve.ops.operation import Context
from tpu_serve.runner.batch import LogitsLayout, LogitsMetadata
from tpu_serve.runner.logprobs import Logprobs, compute_logprobs
from tpu_serve.runner.plan import Plan
from tpu_serve.runner.sampling import PrecedingDrafts, SamplerState, SamplingMetadata, sample
from tpu_serve.runner.step import HeadInputs
from tpu_serve.sharding.mesh import put_rows, sharded, trace_on_mesh

Sampled = tuple[Int32[Array, " samples"], Logprobs]


def head_inputs(plan: Plan) -> HeadInputs:
    mesh = plan.stages[-1].mesh
    hidden: Any = sharded(mesh, (plan.limits.tokens, plan.family.hidden_size), plan.dtype)
    metadata: Any = sharded(mesh, [LogitsLayout(plan).size], jnp.int32)
    return HeadInputs(hidden, metadata)


def compile_sample(plan: Plan, bucket: int) -> jax.stages.Compiled:
    return trace_sample(plan, bucket).lower().compile()


def compile_prompt_logprobs(plan: Plan) -> jax.stages.Compiled:
    return trace_prompt_logprobs(plan).lower().compile()


def trace_sample(plan: Plan, bucket: int) -> jax.stages.Traced:
    """Traces the program that samples a step's tokens, `bucket` rows at a time."""

    def sample_tokens(head: LmHead, state: SamplerState, inputs: HeadInputs) -> tuple[SamplerState, Sampled]:
        def of_slice(count: Array, rows: Array, sampling: SamplingMetadata, drafts: PrecedingDrafts | None) -> Sampled:
            logits = head(inputs.hidden[rows], Context(plan.backend, count[None]))
            tokens, wanted = sample(logits, sampling, drafts, state), sampling.logprobs.max()
            logprobs = partial(compute_logprobs, logits, tokens, wanted - 1)
            return tokens, lax.cond(wanted > 0, logprobs, partial(Logprobs.zeros, bucket))

        count, rows, sampling, drafts, *_ = LogitsLayout(plan).unpack(inputs.logits_metadata)
        empty = (jnp.zeros_like(rows), Logprobs.zeros(len(rows)))
        tokens, logprobs = _in_slices(bucket, of_slice, count, (rows, sampling, drafts), empty)
        return state.record(tokens, sampling, drafts, count), (tokens, logprobs)

    stage = plan.stages[-1]
    arguments = (stage.weights.head, stage.state.sampler, head_inputs(plan))
    return trace_on_mesh(stage.mesh, sample_tokens, arguments, donated=1)


def trace_prompt_logprobs(plan: Plan) -> jax.stages.Traced:
    def prompt_logprobs(head: LmHead, inputs: HeadInputs) -> Logprobs:
        def of_slice(count: Array, rows: Array, targets: Array, top_counts: Array) -> Logprobs:
            logits = head(inputs.hidden[rows], Context(plan.backend, count[None]))
            return compute_logprobs(logits, targets, top_counts.max())

        metadata: LogitsMetadata = LogitsLayout(plan).unpack(inputs.logits_metadata)
        columns = (metadata.prompt_rows, metadata.prompt_targets, metadata.prompt_top_counts)
        size = min(plan.limits.logit_rows, plan.limits.tokens)
        return _in_slices(size, of_slice, metadata.prompt_count, columns, Logprobs.zeros(plan.limits.tokens))

    stage = plan.stages[-1]
    return trace_on_mesh(stage.mesh, prompt_logprobs, (stage.weights.head, head_inputs(plan)))


def _in_slices(size: int, function: Callable[..., Any], count: Int32[Array, ""], inputs: Any, outputs: Any) -> Any:
    """Maps the first `count` rows of `inputs` into `outputs`, `size` rows at a time, since logits take much memory."""

    def run(i: Array, outputs: Any) -> Any:
        start = jnp.minimum(i * size, len(inputs[0]) - size)
        rows = jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, size), inputs)
        return put_rows(outputs, function(jnp.minimum(count - start, size), *rows), start)

    return lax.fori_loop(0, -(-count // size), run, outputs)

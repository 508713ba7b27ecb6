"""Questions about logits whose vocabulary is split over the devices. Nothing is sorted, and no logits are gathered."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from tpu_serve.sampling_params import MAX_LOGPROBS
from tpu_serve.sharding.mesh import all_gather, all_reduce, first_local

Logits = Float32[Array, "rows local_vocab"]


class Scores(NamedTuple):
    logprob: Float32[Array, " rows"]
    rank: Int32[Array, " rows"]
    top_tokens: Int32[Array, "rows most"]
    top_logprobs: Float32[Array, "rows most"]

    @classmethod
    def zeros(cls, rows: int) -> "Scores":
        top = (rows, MAX_LOGPROBS)
        return cls(jnp.zeros(rows), jnp.zeros(rows, jnp.int32), jnp.zeros(top, jnp.int32), jnp.zeros(top))


def local_tokens(logits: Logits) -> Int32[Array, " local_vocab"]:
    return first_local(logits.shape[1]) + jnp.arange(logits.shape[1])


def largest(logits: Logits) -> Float32[Array, " rows"]:
    return all_gather(logits.max(axis=1)).max(axis=0)


def best(logits: Logits) -> tuple[Int32[Array, " rows"], Float32[Array, " rows"]]:
    """Each row's likeliest token, the lowest of equals, and its logit. A NaN wins."""
    local = logits.argmax(axis=1)
    values = all_gather(jnp.take_along_axis(logits, local[:, None], axis=1)[:, 0])
    tokens = all_gather(local + first_local(logits.shape[1]))
    winner = values.argmax(axis=0)[None]
    return jnp.take_along_axis(tokens, winner, axis=0)[0], jnp.take_along_axis(values, winner, axis=0)[0]


def score(logits: Logits, tokens: Int32[Array, " rows"], top_count: Int32[Array, ""]) -> Scores:
    """The log-probability and rank of each row's token, and the row's `top_count` likeliest tokens."""
    shifted = logits - largest(logits)[:, None]
    log_total = jnp.log(all_reduce(jnp.exp(shifted).sum(axis=1)))
    vocabulary = local_tokens(logits)
    own = all_reduce(jnp.where(vocabulary == tokens[:, None], shifted, 0).sum(axis=1))
    ahead = (shifted > own[:, None]) | ((shifted == own[:, None]) & (vocabulary < tokens[:, None]))

    def take_next(i: Array, carry: tuple[Array, Scores]) -> tuple[Array, Scores]:
        left, found = carry
        token, value = best(left)
        return jnp.where(vocabulary == token[:, None], -jnp.inf, left), found._replace(
            top_tokens=found.top_tokens.at[:, i].set(token),
            top_logprobs=found.top_logprobs.at[:, i].set(value - log_total),
        )

    scores = Scores.zeros(len(logits))._replace(logprob=own - log_total, rank=all_reduce(ahead.sum(axis=1)) + 1)
    return lax.fori_loop(0, top_count, take_next, (shifted, scores))[1]

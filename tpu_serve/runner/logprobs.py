"""Argmax and logprobs over a vocabulary that is split across the devices. Nothing is sorted or gathered whole."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from tpu_serve.sampling_params import MAX_LOGPROBS
from tpu_serve.sharding.mesh import all_gather, all_reduce, shard_offset

Logits = Float32[Array, "rows local_vocab"]


class Logprobs(NamedTuple):
    logprob: Float32[Array, " rows"]
    rank: Int32[Array, " rows"]
    top_tokens: Int32[Array, "rows max_logprobs"]
    top_logprobs: Float32[Array, "rows max_logprobs"]

    @classmethod
    def zeros(cls, rows: int) -> "Logprobs":
        top = (rows, MAX_LOGPROBS)
        return cls(jnp.zeros(rows), jnp.zeros(rows, jnp.int32), jnp.zeros(top, jnp.int32), jnp.zeros(top))


def local_tokens(logits: Logits) -> Int32[Array, " local_vocab"]:
    return shard_offset(logits.shape[1]) + jnp.arange(logits.shape[1])


def row_max(logits: Logits) -> Float32[Array, " rows"]:
    return all_gather(logits.max(axis=1)).max(axis=0)


def argmax(logits: Logits) -> tuple[Int32[Array, " rows"], Float32[Array, " rows"]]:
    """Returns each row's most likely token and its logit. Ties go to the lowest id, and a NaN beats any number."""
    local = logits.argmax(axis=1)
    values = all_gather(jnp.take_along_axis(logits, local[:, None], axis=1)[:, 0])
    tokens = all_gather(local + shard_offset(logits.shape[1]))
    winner = values.argmax(axis=0)[None]
    return jnp.take_along_axis(tokens, winner, axis=0)[0], jnp.take_along_axis(values, winner, axis=0)[0]


def compute_logprobs(logits: Logits, tokens: Int32[Array, " rows"], top_count: Int32[Array, ""]) -> Logprobs:
    """Returns the logprob and the rank of each row's token, and the row's `top_count` most likely tokens."""
    shifted = logits - row_max(logits)[:, None]
    log_total = jnp.log(all_reduce(jnp.exp(shifted).sum(axis=1)))
    vocabulary = local_tokens(logits)
    chosen = all_reduce(jnp.where(vocabulary == tokens[:, None], shifted, 0).sum(axis=1))
    ahead = (shifted > chosen[:, None]) | ((shifted == chosen[:, None]) & (vocabulary < tokens[:, None]))

    def take_next(i: Array, carry: tuple[Array, Logprobs]) -> tuple[Array, Logprobs]:
        left, found = carry
        token, value = argmax(left)
        return jnp.where(vocabulary == token[:, None], -jnp.inf, left), found._replace(
            top_tokens=found.top_tokens.at[:, i].set(token),
            top_logprobs=found.top_logprobs.at[:, i].set(value - log_total),
        )

    logprobs = Logprobs.zeros(len(logits))._replace(logprob=chosen - log_total, rank=all_reduce(ahead.sum(axis=1)) + 1)
    return lax.fori_loop(0, top_count, take_next, (shifted, logprobs))[1]

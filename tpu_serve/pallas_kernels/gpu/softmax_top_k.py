"""Picks each token's top-k experts and their routing weights in one GPU launch. XLA takes two, and sorts all logits.

Memory. A token's logits are one row, which its program keeps in registers.

Loops. The grid goes over the tokens, with one warp for each. A program ranks the k likeliest experts one after another,
and then stores each of them, and its weight, at its rank.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float32, Int32

from tpu_serve.operands.weight import reinterpret
from tpu_serve.pallas_kernels.gpu.tiles import load, store

TAKEN = -(2**31)  # the key of an expert that already has a rank; it is below every real key


def softmax_top_k(
    logits: Float32[Array, "tokens experts"], top_k: int, *, renormalize: bool, interpret: bool
) -> tuple[Float32[Array, "tokens top_k"], Int32[Array, "tokens top_k"]]:
    """Returns the routing weights and the ids of each token's likeliest experts, best first. Lower ids win ties.

    The weights are a softmax over the chosen experts if `renormalize` is set, and otherwise over all experts.
    """
    shape = (len(logits), top_k)
    return pl.pallas_call(
        partial(_kernel, renormalize),
        name="softmax_top_k",
        out_shape=(jax.ShapeDtypeStruct(shape, jnp.float32), jax.ShapeDtypeStruct(shape, jnp.int32)),
        grid=(len(logits),),
        compiler_params=plt.CompilerParams(num_warps=1, num_stages=1),
        interpret=interpret,
    )(logits)


def _kernel(renormalize: bool, logits_ref: Any, routing_weights_ref: Any, chosen_ref: Any) -> None:
    token, experts, top_k = pl.program_id(0), logits_ref.shape[1], chosen_ref.shape[1]
    expert = jnp.arange(pl.next_power_of_2(experts))
    exists = expert < experts
    logits = jnp.where(exists, load(logits_ref.at[token, expert], exists), -jnp.inf)
    keys = _sort_keys(logits)

    def rank_next(rank: Array, ranks: Array) -> Array:
        remaining = jnp.where(exists & (ranks == top_k), keys, TAKEN)
        winner = jnp.where(remaining == remaining.max(), expert, experts).min()
        return jnp.where(expert == winner, rank, ranks)

    ranks = lax.fori_loop(0, top_k, rank_next, jnp.full(expert.shape, top_k, jnp.int32))
    is_chosen, weights = ranks < top_k, jnp.exp(logits - logits.max())
    total = jnp.where(is_chosen if renormalize else exists, weights, 0).sum()
    store(routing_weights_ref.at[token, ranks], weights / total, is_chosen)
    store(chosen_ref.at[token, ranks], expert, is_chosen)


def _sort_keys(logits: Float32[Array, " experts"]) -> Int32[Array, " experts"]:
    """Returns integers that sort as the floats do. NaNs are ordered too, so a token's choices are always distinct."""
    bits = reinterpret(logits, jnp.int32)
    return jnp.maximum(jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits), TAKEN + 1)

"""A router's choices and their shares in one launch, where XLA sorts all logits in one and weighs them in another.

A program of one warp serves one token. It ranks the likeliest experts in turn, and each then stores itself at its rank.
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

TAKEN = -(2**31)  # below every key


def softmax_top_k(
    logits: Float32[Array, "tokens experts"], top_k: int, *, renormalize: bool, interpret: bool
) -> tuple[Float32[Array, "tokens top_k"], Int32[Array, "tokens top_k"]]:
    shape = (len(logits), top_k)
    return pl.pallas_call(
        partial(_kernel, renormalize),
        name="softmax_top_k",
        out_shape=(jax.ShapeDtypeStruct(shape, jnp.float32), jax.ShapeDtypeStruct(shape, jnp.int32)),
        grid=(len(logits),),
        compiler_params=plt.CompilerParams(num_warps=1, num_stages=1),
        interpret=interpret,
    )(logits)


def _kernel(renormalize: bool, logits_ref: Any, shares_ref: Any, chosen_ref: Any) -> None:
    token, experts, top_k = pl.program_id(0), logits_ref.shape[1], chosen_ref.shape[1]
    expert = jnp.arange(pl.next_power_of_2(experts))
    exists = expert < experts
    logits = jnp.where(exists, load(logits_ref.at[token, expert], exists), -jnp.inf)
    keys = _ordered(logits)

    def rank_next(rank: Array, ranks: Array) -> Array:
        left = jnp.where(exists & (ranks == top_k), keys, TAKEN)
        winner = jnp.where(left == left.max(), expert, experts).min()
        return jnp.where(expert == winner, rank, ranks)

    ranks = lax.fori_loop(0, top_k, rank_next, jnp.full(expert.shape, top_k, jnp.int32))
    is_chosen, weights = ranks < top_k, jnp.exp(logits - logits.max())
    total = jnp.where(is_chosen if renormalize else exists, weights, 0).sum()
    store(shares_ref.at[token, ranks], weights / total, is_chosen)
    store(chosen_ref.at[token, ranks], expert, is_chosen)


def _ordered(logits: Float32[Array, " experts"]) -> Int32[Array, " experts"]:
    """Integers in the floats' order. A NaN has its place too, so a token's choices always differ."""
    bits = reinterpret(logits, jnp.int32)
    return jnp.maximum(jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits), TAKEN + 1)

"""Sorts the tokens' choices of experts by expert, with a counting sort in one GPU launch. XLA takes five.

Memory. The choices are one flat list, which every program reads in chunks.

Loops. The grid goes over the groups, which are the experts. A program makes two passes over the list. The first counts
the choices of earlier groups, which gives its group's first row. The second assigns rows to its group's choices.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Int32

from tpu_serve.pallas_kernels.gpu.tiles import load, store

MAX_CHUNK = 2048


def sort_by_group(
    chosen: Int32[Array, "tokens top_k"], groups: int, *, interpret: bool
) -> tuple[Int32[Array, " rows"], Int32[Array, "tokens top_k"], Int32[Array, " groups"]]:
    """Returns each sorted row's token, each choice's row, and the groups' sizes. A choice of `groups` gets no row."""
    rows = jax.ShapeDtypeStruct((chosen.size,), jnp.int32)
    tokens, choice_rows, sizes = pl.pallas_call(
        partial(_kernel, chosen.shape[1]),
        name="sort_by_group",
        out_shape=(rows, rows, jax.ShapeDtypeStruct((groups,), jnp.int32)),
        grid=(groups,),
        compiler_params=plt.CompilerParams(num_warps=4, num_stages=1),
        interpret=interpret,
    )(chosen.ravel())
    return tokens, choice_rows.reshape(chosen.shape), sizes


def _kernel(top_k: int, chosen_ref: Any, tokens_ref: Any, choice_rows_ref: Any, sizes_ref: Any) -> None:
    group, (choices,) = pl.program_id(0), chosen_ref.shape
    chunk = min(pl.next_power_of_2(choices), MAX_CHUNK)

    def read(step: Array) -> tuple[Array, Array]:
        choice = step * chunk + jnp.arange(chunk)
        return choice, jnp.where(choice < choices, load(chosen_ref.at[choice], choice < choices), group + 1)

    def count_earlier(step: Array, count: Array) -> Array:
        return count + (read(step)[1] < group).astype(jnp.int32).sum()

    def assign_rows(step: Array, next_row: Array) -> Array:
        choice, chosen = read(step)
        in_group = (chosen == group).astype(jnp.int32)
        # Other groups' choices point past the end, since the interpreter mishandles duplicate indexes even if masked.
        row = jnp.where(in_group, next_row + jnp.cumsum(in_group) - 1, choices)
        store(tokens_ref.at[row], lax.div(choice, top_k), row < choices)
        store(choice_rows_ref.at[choice], row, row < choices)
        return next_row + in_group.sum()

    steps = pl.cdiv(choices, chunk)
    first_row = lax.fori_loop(0, steps, count_earlier, jnp.int32(0))
    sizes_ref[group] = lax.fori_loop(0, steps, assign_rows, first_row) - first_row

"""A layer's routed experts: each token passes through those it chose, and the results are summed by their shares."""

from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from tpu_serve.backends.backend import Backend
from tpu_serve.operands.epilogue import SWIGLU
from tpu_serve.operands.weight import Weight
from tpu_serve.ops.matmul import grouped_matmul
from tpu_serve.pallas_kernels.tpu import experts as tpu


def routed_experts(
    x: Float[Array, "tokens hidden"],
    gate_up: Weight,
    down: Weight,
    chosen: Int32[Array, "tokens top_k"],
    shares: Float32[Array, "tokens top_k"],
    backend: Backend,
    *,
    rows_per_group: int,
) -> Float[Array, "tokens hidden"]:
    """A token's choices differ, except for any that is `gate_up.groups`, which names no expert and adds nothing."""
    if backend.kernels == "pallas" and backend.chip:
        options: Any = {"rows_per_group": rows_per_group, "chip": backend.chip, "interpret": backend.interpret}
        return tpu.routed_experts(x, gate_up, down, chosen, shares, epilogue=SWIGLU, **options)
    tokens, place, sizes = sort_by_group(chosen, gate_up.groups, backend)
    rows = grouped_matmul(x, gate_up, sizes, backend, sources=tokens, gated=True, rows_per_group=rows_per_group)
    rows = grouped_matmul(rows, down, sizes, backend, rows_per_group=rows_per_group)

    # Written out, the sum fuses with the gather. As a reduction, XLA:CPU takes a sixth of a prefill over it.
    top_k, ours = chosen.shape[1], chosen < gate_up.groups
    added = (jnp.where(ours[:, k, None], rows[place[:, k]] * shares[:, k, None], 0) for k in range(top_k))
    return reduce(jnp.add, added)


def softmax_top_k(
    logits: Float32[Array, "tokens experts"], top_k: int, backend: Backend, *, renormalize: bool
) -> tuple[Float32[Array, "tokens top_k"], Int32[Array, "tokens top_k"]]:
    """The shares of each token's likeliest experts, and those experts: the best first, and the lowest of equals."""
    if backend.kernels == "triton":
        from tpu_serve.pallas_kernels.gpu import softmax_top_k as gpu

        return gpu.softmax_top_k(logits, top_k, renormalize=renormalize, interpret=backend.interpret)
    best, experts = lax.top_k(logits, top_k)
    total = jnp.exp((best if renormalize else logits) - best[:, :1]).sum(1, keepdims=True)
    return jnp.exp(best - best[:, :1]) / total, experts


def sort_by_group(
    chosen: Int32[Array, "tokens top_k"], groups: int, backend: Backend
) -> tuple[Int32[Array, " rows"], Int32[Array, "tokens top_k"], Int32[Array, " groups"]]:
    """Each row's token, each choice's row, and the groups' sizes. Undefined for a choice that names no group."""
    if backend.kernels == "triton":
        from tpu_serve.pallas_kernels.gpu import sort_by_group as gpu

        return gpu.sort_by_group(chosen, groups, interpret=backend.interpret)
    order, sizes = jnp.argsort(chosen.ravel()), (chosen.reshape(-1, 1) == jnp.arange(groups)).sum(0)
    return order // chosen.shape[1], jnp.argsort(order).reshape(chosen.shape), sizes

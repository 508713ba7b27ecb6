"""Routing in XLA, and the experts as two grouped matmuls over rows that are sorted by expert."""

from functools import reduce

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from tpu_serve.backends.backend import Backend
from tpu_serve.operands.epilogue import Epilogue
from tpu_serve.operands.weight import Weight


def softmax_top_k(
    _: Backend, logits: Float32[Array, "tokens experts"], top_k: int, *, renormalize: bool
) -> tuple[Float32[Array, "tokens top_k"], Int32[Array, "tokens top_k"]]:
    best, expert_ids = lax.top_k(logits, top_k)
    total = jnp.exp((best if renormalize else logits) - best[:, :1]).sum(1, keepdims=True)
    return jnp.exp(best - best[:, :1]) / total, expert_ids


def sort_by_group(
    _: Backend, expert_ids: Int32[Array, "tokens top_k"], groups: int
) -> tuple[Int32[Array, " rows"], Int32[Array, "tokens top_k"], Int32[Array, " groups"]]:
    order, sizes = jnp.argsort(expert_ids.ravel()), (expert_ids.reshape(-1, 1) == jnp.arange(groups)).sum(0)
    return order // expert_ids.shape[1], jnp.argsort(order).reshape(expert_ids.shape), sizes


def routed_experts(
    backend: Backend,
    x: Float[Array, "tokens hidden"],
    gate_up: Weight,
    down: Weight,
    expert_ids: Int32[Array, "tokens top_k"],
    routing_weights: Float32[Array, "tokens top_k"],
    *,
    epilogue: Epilogue,
    rows_per_group: int,
) -> Float[Array, "tokens hidden"]:
    """Uses the back end's own sort and matmul, so the GPU and the CPU back ends serve with this too."""
    tokens, row_of, sizes = backend.sort_by_group(expert_ids, gate_up.groups)
    rows = backend.grouped_matmul(x, gate_up, sizes, sources=tokens, epilogue=epilogue, rows_per_group=rows_per_group)
    rows = backend.grouped_matmul(rows, down, sizes, rows_per_group=rows_per_group)

    # An unrolled sum fuses with the gather. As a reduction, it takes a sixth of a prefill on XLA:CPU.
    is_local = expert_ids < gate_up.groups
    weighted = (
        jnp.where(is_local[:, k, None], rows[row_of[:, k]] * routing_weights[:, k, None], 0)
        for k in range(expert_ids.shape[1])
    )
    return reduce(jnp.add, weighted)

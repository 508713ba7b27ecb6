"""Naive references for the operations that have Pallas kernels. The self-check compares the kernels with them.

Each is the plainest statement of its operation, in float32, with no tiling and no skipping of unused work. They accept
any back end's layouts, and are far too slow to serve.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32, Shaped

from tpu_serve.backends.backend import Backend, Implementation
from tpu_serve.operands.epilogue import IDENTITY, Epilogue
from tpu_serve.operands.kv_cache import KVCache, from_rows
from tpu_serve.operands.ragged import BlockTable, RaggedBatch
from tpu_serve.operands.weight import NIBBLES, Weight, reinterpret, round_rows


def _dequantized(weight: Weight, group: int) -> Float32[Array, "outputs inputs"]:
    def matrix_of(stack: Array) -> Array:
        matrix = stack[weight.layer, group]
        return matrix if weight.scheme.outputs_first else matrix.reshape(-1, weight.outputs).T

    def per_input(stack: Array | None, default: float) -> Array | float:
        return default if stack is None else matrix_of(stack).repeat(weight.inputs // weight.blocks, axis=1)

    if weight.scheme.dtype == "int4":
        nibbles = matrix_of(weight.values)[..., None] >> 4 * jnp.arange(NIBBLES) & 15
        values = jnp.where(nibbles < 8, nibbles, nibbles - 16).reshape(weight.outputs, weight.inputs)
    else:
        values = reinterpret(matrix_of(weight.values), weight.scheme.dtype)
    return (values.astype(jnp.float32) - per_input(weight.zeros, 0)) * per_input(weight.scales, 1)


def _linear(x: Float[Array, "rows _"], weight: Weight, group: int, epilogue: Epilogue) -> Float32[Array, "rows _"]:
    """Multiplies all rows by one group's matrix."""
    x, row_scales = round_rows(x, weight.scheme.dtype) if weight.scheme.quantize_activations else (x, 1)
    matrix = _dequantized(weight, group)[: weight.outputs - weight.padding, : x.shape[1]]
    return epilogue.apply(jnp.dot(x.astype(jnp.float32), matrix.T, precision="highest") * row_scales)


def _grouped_matmul(
    _: Backend,
    x: Float[Array, "tokens inputs"],
    weight: Weight,
    group_sizes: Int32[Array, " groups"],
    *,
    sources: Int32[Array, " rows"] | None,
    epilogue: Epilogue,
    out_dtype: Any,
    rows_per_group: int,
) -> Float[Array, "rows outputs"]:
    x = x if sources is None else x[sources]
    group_of_row = (jnp.arange(len(x))[:, None] >= jnp.cumsum(group_sizes)).sum(1, keepdims=True)
    groups = range(weight.groups)
    return jnp.select([group_of_row == g for g in groups], [_linear(x, weight, g, epilogue) for g in groups]).astype(
        out_dtype
    )


def _routed_experts(
    _: Backend,
    x: Float[Array, "tokens hidden"],
    gate_up: Weight,
    down: Weight,
    expert_ids: Int32[Array, "tokens top_k"],
    routing_weights: Float32[Array, "tokens top_k"],
    *,
    epilogue: Epilogue,
    rows_per_group: int,
) -> Float32[Array, "tokens hidden"]:
    out = jnp.zeros(x.shape, jnp.float32)
    for expert in range(gate_up.groups):
        activated = lax.optimization_barrier(
            _linear(x, gate_up, expert, epilogue).astype(x.dtype)
        )  # keeps the rounding
        weighted = _linear(activated, down, expert, IDENTITY)[:, None] * routing_weights[..., None]
        out += jnp.where(expert_ids[..., None] == expert, weighted, 0).sum(1)
    return out


def _softmax_top_k(
    _: Backend, logits: Float32[Array, "tokens experts"], top_k: int, *, renormalize: bool
) -> tuple[Float32[Array, "tokens top_k"], Int32[Array, "tokens top_k"]]:
    expert_ids = jnp.argsort(-logits, stable=True)[:, :top_k]
    weights = jnp.take_along_axis(jax.nn.softmax(logits), expert_ids, axis=1)
    return weights / weights.sum(1, keepdims=True) if renormalize else weights, expert_ids


def _sort_by_group(
    _: Backend, expert_ids: Int32[Array, "tokens top_k"], groups: int
) -> tuple[Int32[Array, " rows"], Int32[Array, "tokens top_k"], Int32[Array, " groups"]]:
    order = jnp.argsort(expert_ids.ravel(), stable=True)
    row_of = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))
    sizes = jnp.bincount(expert_ids.ravel(), length=groups + 1)[:groups]
    return order // expert_ids.shape[1], row_of.reshape(expert_ids.shape), sizes


def _positions(batch: RaggedBatch, tokens: int) -> tuple[Int32[Array, " tokens"], Int32[Array, " tokens"]]:
    """Returns each token's sequence, which is out of range for padding, and its position in that sequence."""
    ends = jnp.asarray(batch.query_offsets[1:])
    sequence = (jnp.arange(tokens)[:, None] >= ends).sum(1)
    return sequence, jnp.arange(tokens) + (batch.lengths - ends)[sequence]


def _prepare_write_kv(cache: KVCache, batch: RaggedBatch, block_table: BlockTable, tokens: int) -> tuple[Array, Array]:
    sequence, position = _positions(batch, tokens)
    entry, row = jnp.divmod(position, cache.shape[2])
    block = block_table[batch.slots[sequence], 0, entry]
    return jnp.where(sequence < len(batch.slots), block, cache.shape[1]), row


def _write_kv(
    _: Backend, rows: Shaped[Array, "tokens width"], cache: KVCache, layer: Array, destinations: tuple[Array, Array]
) -> KVCache:
    return cache.at[layer].set(cache[layer].at[destinations].set(rows, mode="drop"))


def _paged_attention(
    _: Backend,
    queries: Float[Array, "tokens kv_heads group head_dim"],
    cache: KVCache,
    layer: Int32[Array, ""],
    batch: RaggedBatch,
    block_table: BlockTable,
    *,
    scale: float,
) -> Float32[Array, "tokens kv_heads group head_dim"]:
    """Computes one token at a time, over all the blocks of its sequence."""
    tokens, kv_heads, _group, head_dim = queries.shape

    def attend(token: tuple[Array, Array, Array]) -> Array:
        query, sequence, position = token
        blocks = block_table[batch.slots[sequence], 0, : cache.shape[1]]  # the rest of the row can only be padding
        rows = cache[layer, blocks].reshape(-1, cache.shape[3])
        keys, values = (x.astype(jnp.float32) for x in from_rows(rows, kv_heads, head_dim))
        is_visible = jnp.arange(len(rows)) <= position
        scores = jnp.einsum("hgd,shd->hgs", query, keys, precision="highest") * scale
        weights = jax.nn.softmax(jnp.where(is_visible, scores, -jnp.inf))
        values = jnp.where(is_visible[:, None, None], values, 0)  # a weight of zero does not cancel a NaN
        return jnp.einsum("hgs,shd->hgd", weights, values, precision="highest")

    return lax.map(attend, (queries.astype(jnp.float32), *_positions(batch, tokens)))


REFERENCES = (
    Implementation("grouped_matmul", "reference", _grouped_matmul),
    Implementation("routed_experts", "reference", _routed_experts),
    Implementation("softmax_top_k", "reference", _softmax_top_k),
    Implementation("sort_by_group", "reference", _sort_by_group),
    Implementation("write_kv", "reference", _write_kv, _prepare_write_kv),
    Implementation("paged_attention", "reference", _paged_attention),
)

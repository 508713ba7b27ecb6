"""Grouped-query self-attention. Each device has some of the heads."""

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from tpu_serve.backends.backend import Backend
from tpu_serve.layers.norm import RmsNorm
from tpu_serve.layers.rope import Rope, Rotation
from tpu_serve.operands.kv_cache import KVCache
from tpu_serve.operands.ragged import BlockTable, RaggedBatch
from tpu_serve.ops.attention import AttentionMetadata, PagedAttention
from tpu_serve.ops.caches import CacheSpec
from tpu_serve.ops.matmul import Matmul
from tpu_serve.ops.operation import Context
from tpu_serve.sharding.mesh import all_reduce


class Attention(struct.PyTreeNode):
    """A `TokenMixer` with a KV cache."""

    qkv: Matmul
    output: Matmul
    qkv_bias: Float32[Array, "*layers qkv"] | None
    output_bias: Float32[Array, "*layers hidden"] | None
    query_norm: RmsNorm | None
    key_norm: RmsNorm | None
    attend: PagedAttention
    rope: Rope = struct.field(pytree_node=False)

    @property
    def cache_spec(self) -> CacheSpec:
        return self.attend.cache_spec

    def prepare(
        self,
        cache: KVCache,
        batch: RaggedBatch,
        block_table: BlockTable,
        positions: Int32[Array, "tokens coordinates"],
        backend: Backend,
    ) -> tuple[Rotation, AttentionMetadata]:
        rotation = lax.optimization_barrier(self.rope.at(positions))  # or XLA sinks it into the loop over the layers
        return rotation, self.attend.prepare(cache, batch, block_table, len(positions), backend)

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        cache: KVCache,
        layer: Int32[Array, ""],
        prepared: tuple[Rotation, AttentionMetadata],
        context: Context,
    ) -> tuple[Float[Array, "tokens hidden"], KVCache]:
        (rotate, metadata), kv_heads, head_dim = prepared, self.attend.kv_heads, self.attend.head_dim
        heads = _add_bias(self.qkv(x, context), self.qkv_bias).reshape(len(x), -1, head_dim)
        query_heads, values = kv_heads * self.attend.group, heads[:, -kv_heads:]
        if self.query_norm and self.key_norm:  # one norm over all heads takes one launch on a GPU instead of several
            is_query = jnp.arange(heads.shape[1])[:, None] < query_heads
            heads = self.key_norm.replace(scale=jnp.where(is_query, self.query_norm.scale, self.key_norm.scale))(heads)
        queries = rotate(heads[:, :query_heads]).reshape(len(x), kv_heads, -1, head_dim)
        keys = rotate(heads[:, query_heads:-kv_heads])
        attended, cache = self.attend(queries, keys, values, cache, layer, metadata, context.backend)
        return _add_bias(all_reduce(self.output(attended.reshape(len(x), -1), context)), self.output_bias), cache


def _add_bias(x: Float[Array, "tokens width"], bias: Float32[Array, " width"] | None) -> Float[Array, "tokens width"]:
    return x if bias is None else (x + bias).astype(x.dtype)

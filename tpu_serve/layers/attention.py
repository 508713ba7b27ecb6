"""Self-attention with grouped queries. Each device has some of the heads."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Float32, Int32

from tpu_serve.layers.context import Context
from tpu_serve.layers.norm import RmsNorm
from tpu_serve.operands.weight import Weight
from tpu_serve.ops.attention import paged_attention
from tpu_serve.ops.pool import Pool
from tpu_serve.sharding.mesh import all_reduce


class Attention(struct.PyTreeNode):
    qkv: Weight
    output: Weight
    qkv_bias: Float32[Array, "*layers qkv"] | None
    output_bias: Float32[Array, "*layers hidden"] | None
    query_norm: RmsNorm | None
    key_norm: RmsNorm | None
    cache_scales: Float32[Array, "*layers 2 kv_heads"] | None
    kv_heads: int = struct.field(pytree_node=False)
    head_dim: int = struct.field(pytree_node=False)
    scale: float = struct.field(pytree_node=False)

    def __call__(
        self, x: Float[Array, "tokens hidden"], pool: Pool, layer: Int32[Array, ""], context: Context
    ) -> tuple[Float[Array, "tokens hidden"], Pool]:
        heads = _biased(context.linear(x, self.qkv), self.qkv_bias).reshape(len(x), -1, self.head_dim)
        query_heads = heads.shape[1] - 2 * self.kv_heads
        values = heads[:, -self.kv_heads :]
        if self.query_norm and self.key_norm:  # over all heads at once, which is one launch on a GPU instead of five
            is_query = jnp.arange(heads.shape[1])[:, None] < query_heads
            heads = self.key_norm.replace(scale=jnp.where(is_query, self.query_norm.scale, self.key_norm.scale))(heads)
        queries, keys = heads[:, :query_heads], heads[:, query_heads : -self.kv_heads]
        queries = context.rotation(queries).reshape(len(x), self.kv_heads, -1, self.head_dim)
        keys = context.rotation(keys)
        place, scales = (pool, layer, context.batch, context.writes), self.cache_scales
        attended, pool = paged_attention(
            queries, keys, values, *place, context.backend, scale=self.scale, cache_scales=scales
        )
        return _biased(all_reduce(context.linear(attended.reshape(len(x), -1), self.output)), self.output_bias), pool


def _biased(x: Float[Array, "tokens width"], bias: Float32[Array, " width"] | None) -> Float[Array, "tokens width"]:
    return x if bias is None else (x + bias).astype(x.dtype)

"""A decoder-only model: an embedding, blocks and a head. The vocabulary is split over the devices."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from tpu_serve.layers.attention import Attention
from tpu_serve.layers.context import Context
from tpu_serve.layers.feed_forward import Mlp, Moe
from tpu_serve.layers.norm import RmsNorm
from tpu_serve.layers.rope import Rope
from tpu_serve.ops.attention import Pool, plan_writes
from tpu_serve.ops.backend import Backend
from tpu_serve.ops.matmul import grouped_matmul
from tpu_serve.pallas_kernels.ragged import RaggedBatch
from tpu_serve.sharding.mesh import all_sum, first_local
from tpu_serve.weight import Weight, reinterpret, select_layer


class Embedding(struct.PyTreeNode):
    table: Weight
    multiplier: float = struct.field(pytree_node=False, default=1.0)

    def __call__(self, tokens: Int32[Array, " tokens"], dtype: Any) -> Float[Array, "tokens hidden"]:
        local = tokens - first_local(self.table.outputs)
        ours = (local >= 0) & (local < self.table.outputs)
        rows = reinterpret(self.table.values[0, 0, jnp.where(ours, local, 0)], self.table.scheme.dtype)
        return all_sum(jnp.where(ours[:, None], rows.astype(dtype), 0)) * self.multiplier


class Block(struct.PyTreeNode):
    attention_norm: RmsNorm
    attention: Attention
    feed_forward_norm: RmsNorm
    feed_forward: Mlp | Moe
    residual_multiplier: float = struct.field(pytree_node=False, default=1.0)

    def __call__(
        self, x: Float[Array, "tokens hidden"], pool: Pool, layer: Int32[Array, ""], context: Context
    ) -> tuple[Float[Array, "tokens hidden"], Pool]:
        attended, pool = self.attention(self.attention_norm(x), pool, layer, context)
        x = self._add(x, attended)
        return self._add(x, self.feed_forward(self.feed_forward_norm(x), context)), pool

    def _add(self, x: Float[Array, "tokens hidden"], y: Float[Array, "tokens hidden"]) -> Float[Array, "tokens hidden"]:
        return (x + y.astype(jnp.float32) * self.residual_multiplier).astype(x.dtype)


class Head(struct.PyTreeNode):
    norm: RmsNorm
    weight: Weight
    vocab_size: int = struct.field(pytree_node=False)
    divisor: float = struct.field(pytree_node=False, default=1.0)

    def __call__(
        self, x: Float[Array, "rows hidden"], rows_in_use: Int32[Array, ""], backend: Backend
    ) -> Float32[Array, "rows local_vocab"]:
        """This device's logits. Those of the vocabulary's padding are minus infinity."""
        head = select_layer(self, 0)
        logits = grouped_matmul(head.norm(x), head.weight, rows_in_use[None], backend, out_dtype=jnp.float32)
        token = first_local(logits.shape[1]) + jnp.arange(logits.shape[1])
        return jnp.where(token < self.vocab_size, logits / self.divisor, -jnp.inf)


class Decoder(struct.PyTreeNode):
    embedding: Embedding
    blocks: tuple[Block, ...]  # declared, one for each layer; loaded, one for each stacked run of alike layers
    head: Head
    rope: Rope = struct.field(pytree_node=False)

    def __call__(
        self, tokens: Int32[Array, " tokens"], pool: Pool, batch: RaggedBatch, backend: Backend, dtype: Any
    ) -> tuple[Float[Array, "tokens hidden"], Pool]:
        _, positions = batch.locate(len(tokens))
        once = plan_writes(batch, len(tokens), pool, backend), self.rope.at(positions)
        context = Context(backend, batch, *lax.optimization_barrier(once))  # or XLA sinks them into the layers' loop

        def run_layer(stack: Block, first: int, carry: tuple[Array, Pool], index: Array) -> tuple[Any, None]:
            return select_layer(stack, index)(*carry, first + index, context), None

        carry, first = (self.embedding(tokens, dtype), pool), 0
        for stack in self.blocks:
            depth = len(stack.attention_norm.scale)
            carry, _ = lax.scan(partial(run_layer, stack, first), carry, jnp.arange(depth))
            first += depth
        return carry

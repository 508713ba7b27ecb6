"""A decoder-only model: an embedding, blocks and a head. The vocabulary is split over the devices."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from tpu_serve.backends.backend import Backend
from tpu_serve.layers.attention import Attention
from tpu_serve.layers.context import Context
from tpu_serve.layers.feed_forward import Chosen, Mlp, Moe
from tpu_serve.layers.norm import RmsNorm
from tpu_serve.layers.rope import Rope
from tpu_serve.layers.vision import VisionTower
from tpu_serve.operands.ragged import RaggedBatch
from tpu_serve.operands.weight import Weight, reinterpret, select_layer
from tpu_serve.ops.attention import plan_writes
from tpu_serve.ops.matmul import grouped_matmul
from tpu_serve.ops.pool import Pool
from tpu_serve.sharding.mesh import all_reduce, first_local


class Seen(NamedTuple):
    """What images bring to a step."""

    is_image: Bool[Array, " tokens"]
    features: Float[Array, "levels tokens hidden"]  # an embedding, then what is added after each of the first layers

    def embed(self, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens hidden"]:
        return jnp.where(self.is_image[:, None], self.features[0], x)

    def add(self, x: Float[Array, "tokens hidden"], layer: Int32[Array, ""]) -> Float[Array, "tokens hidden"]:
        due = (layer + 1 < len(self.features)) & self.is_image.any()
        return lax.cond(due, lambda: x + jnp.where(self.is_image[:, None], self.features[layer + 1], 0), lambda: x)


class Embedding(struct.PyTreeNode):
    table: Weight
    multiplier: float = struct.field(pytree_node=False, default=1.0)

    def __call__(self, tokens: Int32[Array, " tokens"], dtype: Any) -> Float[Array, "tokens hidden"]:
        local = tokens - first_local(self.table.outputs)
        ours = (local >= 0) & (local < self.table.outputs)
        rows = reinterpret(self.table.values[0, 0, jnp.where(ours, local, 0)], self.table.scheme.dtype)
        return all_reduce(jnp.where(ours[:, None], rows.astype(dtype), 0)) * self.multiplier


class Block(struct.PyTreeNode):
    attention_norm: RmsNorm
    attention: Attention
    feed_forward_norm: RmsNorm
    feed_forward: Mlp | Moe
    residual_multiplier: float = struct.field(pytree_node=False, default=1.0)

    def __call__(
        self, x: Float[Array, "tokens hidden"], pool: Pool, layer: Int32[Array, ""], context: Context
    ) -> tuple[Float[Array, "tokens hidden"], Pool, Chosen | None]:
        attended, pool = self.attention(self.attention_norm(x), pool, layer, context)
        x = self._add(x, attended)
        y, chosen = self.feed_forward(self.feed_forward_norm(x), context)
        return self._add(x, y), pool, chosen

    @property
    def depth(self) -> int:
        """Of a stack."""
        return len(self.attention_norm.scale)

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
    """The whole model, or a stage of it: a range of layers, and those of the other parts that go with them."""

    embedding: Embedding | None
    blocks: tuple[Block, ...]  # declared, one for each layer; loaded, one for each stacked run of alike layers
    head: Head | None
    rope: Rope = struct.field(pytree_node=False)
    vision: VisionTower | None = None  # a program of its own runs it
    first_layer: int = struct.field(pytree_node=False, default=0)

    @property
    def expert_layers(self) -> int:
        return sum(stack.depth for stack in self.blocks if isinstance(stack.feed_forward, Moe))

    def stage(self, layers: range) -> "Decoder":
        """The tower goes with the head, since the host that schedules reads what both of them yield."""
        is_last = layers.stop == len(self.blocks)
        return self.replace(
            embedding=None if layers.start else self.embedding,
            blocks=self.blocks[layers.start : layers.stop],
            head=self.head if is_last else None,
            vision=self.vision if is_last else None,
            first_layer=layers.start,
        )

    def __call__(
        self,
        x: Int32[Array, " tokens"] | Float[Array, "tokens hidden"],
        pool: Pool,
        batch: RaggedBatch,
        position_shifts: Int32[Array, "tokens 3"] | None,
        seen: Seen | None,
        backend: Backend,
        dtype: Any,
    ) -> tuple[Float[Array, "tokens hidden"], Pool, list[Int32[Array, "_ tokens top_k"]]]:
        """The first stage takes tokens, and the others what the one before yields. Each has a pool of its own.

        The last result has the experts that each stack chose. It costs nothing in a program that drops it.
        """
        _, positions = batch.locate(len(x))
        positions = positions[:, None] + (0 if position_shifts is None else position_shifts)
        once = batch.token_count[None], plan_writes(batch, len(x), pool, backend), self.rope.at(positions)
        context = Context(backend, batch, *lax.optimization_barrier(once))  # or XLA sinks them into the layers' loop

        def run_layer(stack: Block, first: int, carry: tuple[Array, Pool, Array], _: None) -> tuple[Any, Chosen | None]:
            x, pool, index = carry
            x, pool, chosen = select_layer(stack, index)(x, pool, first + index, context)
            return (seen.add(x, self.first_layer + first + index) if seen else x, pool, index + 1), chosen

        if self.embedding:
            x = self.embedding(x, dtype)
            x = seen.embed(x) if seen else x
        routes, first = [], 0
        for stack in self.blocks:
            (x, pool, _), chosen = lax.scan(partial(run_layer, stack, first), (x, pool, 0), length=stack.depth)
            routes += [] if chosen is None else [chosen]
            first += stack.depth
        return x, pool, routes

"""A decoder-only model: an embedding, decoder layers and an LM head. The vocabulary is split over the devices."""

from collections import Counter, OrderedDict
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from tpu_serve.backends.backend import Backend
from tpu_serve.config import EngineConfig
from tpu_serve.layers.feed_forward import Hidden, Mlp, Moe
from tpu_serve.layers.norm import RmsNorm
from tpu_serve.layers.stack import Index, LayerStack, Position
from tpu_serve.layers.vision import VisionTower
from tpu_serve.operands.ragged import BlockTable, RaggedBatch
from tpu_serve.operands.weight import Weight, reinterpret, select_layer
from tpu_serve.ops.caches import CacheSpec
from tpu_serve.ops.experts import ExpertIds
from tpu_serve.ops.matmul import Matmul
from tpu_serve.ops.operation import Context, Cost, Workload, operations_in
from tpu_serve.sharding.mesh import all_reduce, shard_offset

# The float32 copies that XLA may keep alive at once: of the hidden states in a layer, and of the logits in sampling.
HIDDEN_COPIES, LOGITS_COPIES = 6, 10

Caches = OrderedDict[CacheSpec, Any]  # a plain dict would not do as a pytree, since specs cannot be sorted
BlockTables = OrderedDict[CacheSpec, BlockTable]


class TokenMixer(Protocol):
    """The part of a decoder layer through which tokens see each other, such as attention."""

    @property
    def cache_spec(self) -> CacheSpec:
        """The kind of state that it keeps for each sequence."""

    def prepare(
        self,
        cache: Any,
        batch: RaggedBatch,
        block_table: BlockTable,
        positions: Int32[Array, "tokens coordinates"],
        backend: Backend,
    ) -> Any:
        """Does the work that all layers of its kind share, such as the rope angles, once for each step."""

    def __call__(
        self, x: Hidden, cache: Any, layer: Int32[Array, ""], prepared: Any, context: Context
    ) -> tuple[Hidden, Any]:
        """Returns its output and the updated cache. `layer` is its index in that cache."""


class ImageEmbeddings(NamedTuple):
    """The vision tower's output for the image tokens of a step.

    Level 0 replaces a token's embedding. Level i + 1 is added to its hidden state after layer i (DeepStack).
    """

    is_image: Bool[Array, " tokens"]
    levels: Float[Array, "levels tokens hidden"]

    def embed(self, x: Hidden) -> Hidden:
        return jnp.where(self.is_image[:, None], self.levels[0], x)

    def add_after(self, layer: Index, x: Hidden) -> Hidden:
        applies = (layer + 1 < len(self.levels)) & self.is_image.any()
        return lax.cond(applies, lambda: x + jnp.where(self.is_image[:, None], self.levels[layer + 1], 0), lambda: x)


class Embedding(struct.PyTreeNode):
    table: Weight
    multiplier: float = struct.field(pytree_node=False, default=1.0)

    def __call__(self, tokens: Int32[Array, " tokens"], dtype: Any) -> Hidden:
        local = tokens - shard_offset(self.table.outputs)
        is_local = (local >= 0) & (local < self.table.outputs)
        rows = reinterpret(self.table.values[0, 0, jnp.where(is_local, local, 0)], self.table.scheme.dtype)
        return all_reduce(jnp.where(is_local[:, None], rows.astype(dtype), 0)) * self.multiplier


class DecoderLayer(struct.PyTreeNode):
    mixer_norm: RmsNorm
    mixer: TokenMixer
    feed_forward_norm: RmsNorm
    feed_forward: Mlp | Moe
    residual_multiplier: float = struct.field(pytree_node=False, default=1.0)

    def __call__(
        self, x: Hidden, cache: Any, layer: Int32[Array, ""], prepared: Any, context: Context
    ) -> tuple[Hidden, Any, ExpertIds | None]:
        mixed, cache = self.mixer(self.mixer_norm(x), cache, layer, prepared, context)
        x = self._add_residual(x, mixed)
        y, expert_ids = self.feed_forward(self.feed_forward_norm(x), context)
        return self._add_residual(x, y), cache, expert_ids

    def cost(self, workload: Workload, backend: Backend, config: EngineConfig) -> Cost:
        """Returns the cost of one such layer: that of its operations, and the memory for the hidden states."""
        cost = Cost.of_sequence(operation.cost(workload, backend, config) for operation in operations_in(self))
        hidden_bytes = 4 * workload.tokens * self.mixer_norm.scale.shape[-1]
        return cost._replace(scratch_bytes=cost.scratch_bytes + HIDDEN_COPIES * hidden_bytes)

    def _add_residual(self, x: Hidden, y: Hidden) -> Hidden:
        return (x + y.astype(jnp.float32) * self.residual_multiplier).astype(x.dtype)


class LmHead(struct.PyTreeNode):
    norm: RmsNorm
    projection: Matmul
    vocab_size: int = struct.field(pytree_node=False)
    divisor: float = struct.field(pytree_node=False, default=1.0)

    @property
    def local_vocab(self) -> int:
        """The width of one device's shard of the vocabulary, when the weight has that device's shape."""
        return self.projection.weight.outputs

    def __call__(self, x: Float[Array, "rows hidden"], context: Context) -> Float32[Array, "rows local_vocab"]:
        """Returns the logits of this device's shard of the vocabulary. Those of its padding are minus infinity."""
        head = select_layer(self, 0)
        logits = head.projection(head.norm(x), context)
        token = shard_offset(logits.shape[1]) + jnp.arange(logits.shape[1])
        return jnp.where(token < self.vocab_size, logits / self.divisor, -jnp.inf)

    def cost(self, rows: float, backend: Backend, config: EngineConfig) -> Cost:
        """Returns the cost of that many rows of logits, with the memory for sampling from them."""
        cost = self.projection.cost(Workload(rows, rows), backend, config)
        return cost._replace(scratch_bytes=LOGITS_COPIES * 4 * rows * self.local_vocab)


class Decoder(struct.PyTreeNode):
    """A whole model, or one pipeline stage of it.

    The same tree is used four times over. A family declares it with weight specs as leaves, the checkpoint turns those
    into sources, the planner turns those into abstract arrays, and the loader into real ones.
    """

    embedding: Embedding | None
    stack: LayerStack[DecoderLayer]
    head: LmHead | None
    vision: VisionTower | None = None  # it runs as a program of its own
    first_layer: int = struct.field(pytree_node=False, default=0)

    @property
    def cache_layers(self) -> Counter[CacheSpec]:
        """Each kind of cache that the layers declare, and how many of them keep it."""
        return Counter(layer.mixer.cache_spec for layer in self.stack.layers)

    @property
    def experts_per_token(self) -> list[int]:
        """The top-k of each MoE layer."""
        return list(filter(None, (layer.feed_forward.experts_per_token for layer in self.stack.layers)))

    def cost(self, workload: Workload, backend: Backend, config: EngineConfig) -> Cost:
        """Returns the cost of a step that computes one row of logits for each sequence."""
        of_kind = [layer.cost(workload, backend, config) for layer in self.stack.kinds]
        layers = Cost.of_sequence(of_kind[kind] for kind in self.stack.order)
        head = self.head.cost(workload.sequences, backend, config) if self.head else Cost()
        return Cost(*map(sum, zip(layers, head, strict=True)))  # separate programs, whose scratch may be alive together

    def stage(self, layers: range) -> "Decoder":
        """Returns one pipeline stage. The vision tower goes with the head, since host 0 reads the outputs of both."""
        is_last = layers.stop == len(self.stack.order)
        return self.replace(
            embedding=None if layers.start else self.embedding,
            stack=LayerStack.of(self.stack.layers[layers.start : layers.stop]),
            head=self.head if is_last else None,
            vision=self.vision if is_last else None,
            first_layer=layers.start,
        )

    def __call__(
        self,
        x: Int32[Array, " tokens"] | Hidden,
        caches: Caches,
        batch: RaggedBatch,
        block_tables: BlockTables,
        position_shifts: Int32[Array, "tokens 3"] | None,
        images: ImageEmbeddings | None,
        backend: Backend,
        dtype: Any,
    ) -> tuple[Hidden, Caches, Int32[Array, "moe_layers tokens top_k"] | None]:
        """Runs the layers on token ids or, in a later stage, on the previous stage's hidden states.

        Returns the hidden states, the updated caches, and the experts that each MoE layer picked. The last of these
        costs nothing in a program that does not use it.
        """
        _, positions = batch.locate(len(x))
        positions = positions[:, None] + (0 if position_shifts is None else position_shifts)
        context = Context(backend, lax.optimization_barrier(batch.token_count[None]))
        specs = [layer.mixer.cache_spec for layer in self.stack.kinds]
        prepared = [
            layer.mixer.prepare(caches[spec], batch, block_tables[spec], positions, backend)
            for layer, spec in zip(self.stack.kinds, specs, strict=True)
        ]

        def run_layer(layer: DecoderLayer, at: Position, carry: tuple[Hidden, Caches]) -> tuple[Any, ExpertIds | None]:
            (x, caches), spec = carry, specs[at.kind]
            in_cache = sum(count for count, other in zip(at.earlier, specs, strict=True) if other == spec)
            x, cache, expert_ids = layer(x, caches[spec], jnp.asarray(in_cache, jnp.int32), prepared[at.kind], context)
            x = images.add_after(self.first_layer + at.layer, x) if images else x
            return (x, caches | {spec: cache}), expert_ids

        if self.embedding:
            x = self.embedding(x, dtype)
            x = images.embed(x) if images else x
        (x, caches), routes = self.stack.scan(run_layer, (x, caches))
        return x, caches, routes

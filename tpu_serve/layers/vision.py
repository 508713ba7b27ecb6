"""A vision transformer that encodes one image of any shape.

Each square of `merge` x `merge` patches becomes one token, and the patches arrive ordered by square. Heads and hidden
units are split over the devices, as in the decoder. The results for rows past the image's patches are undefined.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Float32, Int32

from tpu_serve.backends.backend import Backend
from tpu_serve.layers.norm import LayerNorm
from tpu_serve.layers.rope import Rope, Rotation
from tpu_serve.layers.stack import LayerStack, Position
from tpu_serve.operands.weight import Weight, reinterpret, select_layer
from tpu_serve.ops.attention import FullAttention
from tpu_serve.ops.matmul import Matmul
from tpu_serve.ops.operation import Context
from tpu_serve.sharding.mesh import all_reduce

Rows = Float[Array, "rows _"]


class Linear(struct.PyTreeNode):
    matmul: Matmul
    bias: Float32[Array, "*layers outputs"]
    is_row_parallel: bool = struct.field(pytree_node=False)  # its inputs are split over the devices

    def __call__(self, x: Rows, context: Context) -> Rows:
        y = self.matmul(x, context)
        return ((all_reduce(y) if self.is_row_parallel else y) + self.bias).astype(x.dtype)


class VisionMlp(struct.PyTreeNode):
    up: Linear
    down: Linear
    exact_gelu: bool = struct.field(pytree_node=False)

    def __call__(self, x: Rows, context: Context) -> Rows:
        inner = jax.nn.gelu(self.up(x, context).astype(jnp.float32), approximate=not self.exact_gelu)
        return self.down(inner.astype(x.dtype), context)


class PatchEmbedding(struct.PyTreeNode):
    projection: Linear
    positions: Weight  # a square grid of learned embeddings, which is interpolated to the image's shape
    frames: int = struct.field(
        pytree_node=False
    )  # the projection takes this many video frames, so an image is repeated

    def __call__(
        self,
        pixels: Float[Array, "patches channels area"],
        coordinates: Int32[Array, "patches 2"],
        grid: Int32[Array, " 2"],
        context: Context,
    ) -> Rows:
        x = self.projection(jnp.repeat(pixels, self.frames, axis=1).reshape(len(pixels), -1), context)
        side = math.isqrt(self.positions.outputs)
        exact = jnp.minimum(coordinates * (side - 1) / jnp.maximum(grid - 1, 1), side - 1)
        blend = jnp.zeros(x.shape, jnp.float32)
        for corner in np.ndindex(2, 2):
            nearby = exact.astype(jnp.int32) + np.array(corner)
            row, column = jnp.minimum(nearby, side - 1).T
            learned = reinterpret(self.positions.values[0, 0, row * side + column], self.positions.scheme.dtype)
            blend += learned * (1 - jnp.abs(exact - nearby)).prod(1, keepdims=True)
        return (x + blend).astype(x.dtype)


class VisionBlock(struct.PyTreeNode):
    attention_norm: LayerNorm
    qkv: Linear
    attend: FullAttention
    output: Linear
    mlp_norm: LayerNorm
    mlp: VisionMlp
    head_dim: int = struct.field(pytree_node=False)

    def __call__(self, x: Rows, rotation: Rotation, context: Context) -> Rows:
        queries, keys, values = jnp.split(self.qkv(self.attention_norm(x), context), 3, axis=1)
        queries, keys, values = (each.reshape(len(x), -1, self.head_dim) for each in (queries, keys, values))
        attended = self.attend(rotation(queries), rotation(keys), values, context)
        x += self.output(attended.reshape(len(x), -1), context)
        return x + self.mlp(self.mlp_norm(x), context)


class Merger(struct.PyTreeNode):
    """Merges each square of patches into one token. Its norm applies either to each patch or to the whole square."""

    norm: LayerNorm
    mlp: VisionMlp

    def __call__(self, x: Rows, tokens: int, context: Context) -> Rows:
        return self.mlp(self.norm(x.reshape(-1, len(self.norm.scale))).reshape(tokens, -1), context)


class VisionTower(struct.PyTreeNode):
    embedding: PatchEmbedding
    stack: LayerStack[VisionBlock]
    mergers: tuple[Merger, ...]  # one for the last block's output, and then one for each tap
    rope: Rope = struct.field(pytree_node=False)
    taps: tuple[int, ...] = struct.field(pytree_node=False)  # the blocks whose outputs DeepStack uses
    merge: int = struct.field(pytree_node=False)  # the side of a square, in patches

    def __call__(
        self, pixels: Float[Array, "patches channels area"], grid: Int32[Array, " 2"], backend: Backend
    ) -> Float[Array, "levels tokens hidden"]:
        """Returns the levels of `ImageEmbeddings` for an image of `grid` rows and columns of patches."""
        square, within = jnp.divmod(jnp.arange(len(pixels)), self.merge**2)
        coordinates = jnp.stack(jnp.divmod(square, grid[1] // self.merge), 1) * self.merge
        coordinates += jnp.stack(jnp.divmod(within, self.merge), 1)
        context, rotation = Context(backend, grid.prod()[None]), self.rope.at(coordinates)

        def run_block(block: VisionBlock, at: Position, carry: tuple[Rows, Array]) -> tuple[Any, None]:
            x, tapped = carry
            x = block(x, rotation, context)
            # Every block writes to the next tap's entry, so the last write to each entry is that of the tapped block.
            return (x, tapped.at[(np.array(self.taps) < at.layer).sum()].set(x, mode="drop")), None

        x = select_layer(self.embedding, 0)(pixels, coordinates, grid, context)
        tapped = jnp.zeros((max(len(self.taps), 1), *x.shape), x.dtype)
        (x, tapped), _ = self.stack.scan(run_block, (x, tapped))
        tokens, merged = len(x) // self.merge**2, Context(backend, context.num_tokens // self.merge**2)
        inputs = zip(self.mergers, [x, *tapped], strict=False)
        return jnp.stack([select_layer(merger, 0)(rows, tokens, merged) for merger, rows in inputs])

"""A vision transformer for one image of any shape. Its patches come square by square, as they will be merged.

Heads and hidden units are split over the devices, as in the decoder. Rows past the image's patches are undefined.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from tpu_serve.backends.backend import Backend
from tpu_serve.layers.norm import LayerNorm
from tpu_serve.layers.rope import Rope, Rotation
from tpu_serve.operands.weight import Weight, reinterpret, select_layer
from tpu_serve.ops.full_attention import full_attention
from tpu_serve.ops.matmul import grouped_matmul
from tpu_serve.sharding.mesh import all_reduce

Rows = Float[Array, "rows _"]


@dataclass(frozen=True)
class InUse:
    rows: Int32[Array, ""]
    backend: Backend


class Linear(struct.PyTreeNode):
    weight: Weight
    bias: Float32[Array, "*layers outputs"]
    sums: bool = struct.field(pytree_node=False)  # its inputs are split over the devices

    def __call__(self, x: Rows, used: InUse) -> Rows:
        y = grouped_matmul(x, self.weight, used.rows[None], used.backend)
        return ((all_reduce(y) if self.sums else y) + self.bias).astype(x.dtype)


class VisionMlp(struct.PyTreeNode):
    up: Linear
    down: Linear
    exact_gelu: bool = struct.field(pytree_node=False)

    def __call__(self, x: Rows, used: InUse) -> Rows:
        inner = jax.nn.gelu(self.up(x, used).astype(jnp.float32), approximate=not self.exact_gelu)
        return self.down(inner.astype(x.dtype), used)


class PatchEmbedding(struct.PyTreeNode):
    projection: Linear
    positions: Weight  # a square table, which is stretched over the image
    frames: int = struct.field(pytree_node=False)  # it was made for video, and an image is one that stands still

    def __call__(
        self,
        pixels: Float[Array, "patches channels area"],
        places: Int32[Array, "patches 2"],
        grid: Int32[Array, " 2"],
        used: InUse,
    ) -> Rows:
        x = self.projection(jnp.repeat(pixels, self.frames, axis=1).reshape(len(pixels), -1), used)
        side = math.isqrt(self.positions.outputs)
        exact = jnp.minimum(places * (side - 1) / jnp.maximum(grid - 1, 1), side - 1)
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
    output: Linear
    mlp_norm: LayerNorm
    mlp: VisionMlp
    head_dim: int = struct.field(pytree_node=False)

    def __call__(self, x: Rows, rotation: Rotation, used: InUse) -> Rows:
        queries, keys, values = jnp.split(self.qkv(self.attention_norm(x), used), 3, axis=1)
        queries, keys, values = (each.reshape(len(x), -1, self.head_dim) for each in (queries, keys, values))
        attended = full_attention(rotation(queries), rotation(keys), values, used.rows)
        x += self.output(attended.reshape(len(x), -1), used)
        return x + self.mlp(self.mlp_norm(x), used)


class Merger(struct.PyTreeNode):
    """Makes one token of each square of patches. Its norm is as wide as a patch, or as a square."""

    norm: LayerNorm
    mlp: VisionMlp

    def __call__(self, x: Rows, tokens: int, used: InUse) -> Rows:
        return self.mlp(self.norm(x.reshape(-1, len(self.norm.scale))).reshape(tokens, -1), used)


class VisionTower(struct.PyTreeNode):
    embedding: PatchEmbedding
    blocks: tuple[VisionBlock, ...]  # as the decoder's
    mergers: tuple[Merger, ...]  # of the last block, then of each tapped one
    rope: Rope = struct.field(pytree_node=False)
    taps: tuple[int, ...] = struct.field(pytree_node=False)
    merge: int = struct.field(pytree_node=False)  # the side of a square, in patches

    def __call__(
        self, pixels: Float[Array, "patches channels area"], grid: Int32[Array, " 2"], backend: Backend
    ) -> Float[Array, "levels tokens hidden"]:
        """The first level replaces the tokens' embeddings. The others are added after the decoder's first layers."""
        square, within = jnp.divmod(jnp.arange(len(pixels)), self.merge**2)
        places = jnp.stack(jnp.divmod(square, grid[1] // self.merge), 1) * self.merge
        places += jnp.stack(jnp.divmod(within, self.merge), 1)
        used, rotation = InUse(grid.prod(), backend), self.rope.at(places)

        def run_block(stack: VisionBlock, first: int, index: Array, carry: tuple[Rows, Array]) -> Any:
            x, tapped = carry
            x = select_layer(stack, index)(x, rotation, used)
            # Every block writes to the slot of the next tap, which so ends up holding its own block's output.
            return x, tapped.at[(np.array(self.taps) < first + index).sum()].set(x, mode="drop")

        x, first = select_layer(self.embedding, 0)(pixels, places, grid, used), 0
        tapped = jnp.zeros((max(len(self.taps), 1), *x.shape), x.dtype)
        for stack in self.blocks:
            depth = len(stack.mlp_norm.scale)
            x, tapped = lax.fori_loop(0, depth, partial(run_block, stack, first), (x, tapped))
            first += depth
        tokens, merged = len(x) // self.merge**2, InUse(used.rows // self.merge**2, backend)
        inputs = zip(self.mergers, [x, *tapped], strict=False)
        return jnp.stack([select_layer(merger, 0)(rows, tokens, merged) for merger, rows in inputs])

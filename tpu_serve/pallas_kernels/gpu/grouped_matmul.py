"""The grouped matmul for GPUs, which multiplies each group of rows by that group's matrix.

Memory. The rows, sorted by group, and the whole stack of weights lie in HBM, both with the inputs innermost, as 8-bit
tensor cores require. Triton pipelines tiles of both through shared memory, with the weights in their stored type. If a
stored word holds several weights, the weights at one position of all words form a plane. The rows' inputs are
rearranged into matching planes, so that unpacking moves no data between threads.

Loops. The grid is (panel, visit, split). A panel is a range of outputs, a visit is a tile of one group's rows counted
from the group's first row, and a split is a range of inputs. The grid is sized for the worst routing, and the spare
programs exit at once, so a group without rows is never read. A program steps through the words of its split. If there
are several splits, XLA adds up their results and applies the epilogue.

A program computes the transposed product, weights times rows. Only the left operand may come from registers, where the
weights are widened, and only the right operand may be as narrow as a decode's few rows.

Scales. A quantization block that consists of whole steps is multiplied step by step and the products are scaled, so
the weights stay exact. Smaller blocks would make the loads too short, so their weights are scaled first, and rounded to
the activations' type.
"""

import math
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float, Float32, Int32, Shaped

from tpu_serve.devices.cards import Card
from tpu_serve.operands.epilogue import IDENTITY, Epilogue
from tpu_serve.operands.weight import Weight, reinterpret, round_rows
from tpu_serve.pallas_kernels.gpu.matmul_tiling import Tiling, choose_tiling
from tpu_serve.pallas_kernels.gpu.quantize_rows import quantize_rows
from tpu_serve.pallas_kernels.gpu.tiles import dot, find_visit, load, load_list, max_visits, store, within
from tpu_serve.pallas_kernels.gpu.unpacking import unpack

# In byte arrays of these sizes, Pallas uses signed 32-bit offsets, which overflow.
OVERFLOWING = range(2**31 + 1, 2**32 + 1)


def grouped_matmul(
    x: Float[Array, "tokens inputs"],
    weight: Weight,
    group_sizes: Int32[Array, " groups"],
    *,
    sources: Int32[Array, " rows"] | None,
    epilogue: Epilogue,
    out_dtype: Any,
    rows_per_group: int,
    card: Card,
    interpret: bool,
) -> Float[Array, "rows outputs"]:
    """Returns the epilogue of each row's products with its group's matrix. Rows after the last group are undefined.

    The rows are `x[sources]`, or `x` itself if `sources` is None. `rows_per_group` is the expected size of a group, and
    only tunes the tiles.
    """
    projections, row_scales = epilogue.projections, None
    rows, outputs = len(x if sources is None else sources), weight.outputs // projections
    if weight.scheme.quantize_activations:
        if weight.scheme.dtype in card.fast_8bit and x.size not in OVERFLOWING:
            x, row_scales = quantize_rows(x, weight.scheme.dtype, interpret=interpret)
        else:
            x, row_scales = round_rows(x, weight.scheme.dtype)
    if _reads_pairs(weight, x.dtype, projections):  # XLA makes no copy for this
        weight = weight.replace(values=reinterpret(weight.values.reshape(*weight.values.shape[:3], -1, 2), jnp.int16))
    planes = x.reshape(len(x), weight.values.shape[3], -1).transpose(2, 0, 1)
    tiling = choose_tiling(planes, rows, weight, projections, rows_per_group, card)
    parts = pl.pallas_call(
        partial(_kernel, tiling, card, epilogue if tiling.splits == 1 else IDENTITY),
        name="grouped_matmul",
        out_shape=jax.ShapeDtypeStruct((tiling.splits, rows, outputs), jnp.float32 if tiling.splits > 1 else out_dtype),
        grid=(pl.cdiv(outputs, tiling.columns), max_visits(rows, weight.groups, tiling.rows), tiling.splits),
        compiler_params=plt.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages),
        interpret=interpret,
    )(group_sizes, sources, planes, row_scales, weight)
    total = reduce(jnp.add, parts)  # unlike a reduction, explicit additions fuse with the operations that follow
    # The epilogue needs complete sums, so a split matmul applies it here. Only single projections are ever split.
    return (total if tiling.splits == 1 else epilogue.function(total)).astype(out_dtype)


def _reads_pairs(weight: Weight, x_dtype: Any, projections: int) -> bool:
    """Returns whether to read 8-bit weights as 16-bit words, with two planes.

    Triton fetches bytes that it must widen in half-size pieces, which with several projections costs more than planes
    do. Pairs also halve the offsets into a stack whose size is in `OVERFLOWING`.
    """
    is_faster = projections > 1 and x_dtype == jnp.bfloat16 and weight.inputs % (2 * weight.blocks) == 0
    return weight.values.dtype.itemsize == 1 and (is_faster or weight.values.size in OVERFLOWING)


def _kernel(
    tiling: Tiling,
    card: Card,
    epilogue: Epilogue,
    sizes_ref: Any,
    sources_ref: Any,
    x_ref: Any,
    row_scales_ref: Any,
    weight: Weight,
    out_ref: Any,
) -> None:
    group, first_row, end_row = find_visit(load_list(sizes_ref, weight.groups), tiling.rows, pl.program_id(1))
    first_column = pl.program_id(0) * tiling.columns
    split = pl.program_id(2) if tiling.splits > 1 else jnp.int32(0)
    (planes, _, words), outputs = x_ref.shape, out_ref.shape[2]
    projections, steps = epilogue.projections, pl.cdiv(words, tiling.words) // tiling.splits

    @pl.when(first_row < end_row)
    def _if_in_use() -> None:
        rows = first_row + jnp.arange(tiling.rows)[:, None]
        in_group = rows < end_row
        sources = rows if sources_ref is None else load(sources_ref.at[rows], in_group)
        in_panel = within(first_column + jnp.arange(tiling.columns), outputs, tiling.columns)
        matrix = (weight.layer[...], group)  # type: ignore[index]
        panels = [
            _Panel(weight, matrix, projection * outputs + first_column, in_panel, tiling, card)
            for projection in range(projections)
        ]

        def step(index: Array, sums: list[Array]) -> list[Array]:
            start = (split * steps + index) * tiling.words
            word = start + jnp.arange(tiling.words)[None]
            in_row = within(word, words, tiling.words)
            x = [load(x_ref.at[jnp.int32(plane), sources, word], in_group, in_row).T for plane in range(planes)]
            return [panel.add(total, x, start, in_row) for total, panel in zip(sums, panels, strict=True)]

        is_integer = x_ref.dtype == jnp.int8 and weight.blocks == 1
        zeros = jnp.zeros((tiling.columns, tiling.rows), jnp.int32 if is_integer else jnp.float32)
        # The scales are loaded before the loop so that they arrive during it. Otherwise each program would wait.
        row_scales = 1.0 if row_scales_ref is None else load(row_scales_ref.at[sources, jnp.int32(0)], in_group).T
        output_scales = [panel.output_scales() for panel in panels]
        sums = lax.fori_loop(0, steps, step, [zeros] * projections)
        y = epilogue.function(*(total * scales * row_scales for total, scales in zip(sums, output_scales, strict=True)))
        tile = out_ref.at[split, pl.ds(first_row, tiling.rows), pl.ds(first_column, tiling.columns)]
        store(tile, y.T, in_group, in_panel)


@dataclass(frozen=True)
class _Panel:
    """The outputs of one projection of one matrix that a program computes."""

    weight: Weight  # its arrays are refs
    matrix: tuple[Array, Array]  # the layer and the group
    first: Array  # the first column
    in_range: Array | None  # the mask of the columns that exist
    tiling: Tiling
    card: Card

    def add(
        self,
        total: Shaped[Array, "columns rows"],
        x: list[Shaped[Array, "words rows"]],
        start: Array,
        in_row: Array | None,
    ) -> Shaped[Array, "columns rows"]:
        """Returns `total` plus one step's product. The caller applies per-output scales, from `output_scales`."""
        weight, dtype = self.weight, x[0].dtype
        stored = weight.values.at[*self.matrix, self._columns, pl.ds(start, self.tiling.words)]
        words = load(stored, self._tile_mask, in_row)

        def product(matrices: list[Array], start: Array | int) -> Array:
            return sum(map(dot, matrices, x), start)  # type: ignore[return-value]

        has_small_blocks = weight.blocks > 1 and self._block_words % self.tiling.words
        if dtype.itemsize == 1 and (has_small_blocks or weight.zeros is not None):
            raise ValueError("8-bit activations need weights without zero points, in blocks of whole steps")
        if has_small_blocks:
            scales, zeros = (
                0 if stack is None else self._load_for_words(stack, start) for stack in (weight.scales, weight.zeros)
            )
            planes = unpack(words, weight.scheme.dtype, jnp.float32, self.card)
            return product([((plane - zeros) * scales).astype(dtype) for plane in planes], total)
        planes, block = unpack(words, weight.scheme.dtype, dtype, self.card), lax.div(start, self._block_words)
        if weight.zeros is not None:  # bfloat16 holds the difference of two bytes exactly
            zeros = self._load_for_block(weight.zeros, block).astype(dtype)
            planes = [plane - zeros for plane in planes]
        if weight.blocks == 1:
            return product(planes, total)
        return total + product(planes, 0) * self._load_for_block(weight.scales, block)

    def output_scales(self) -> Float32[Array, "columns 1"] | float:
        """Returns each output's scale, or 1 if the weight has no scales or has them by block."""
        per_output = self.weight.scales is not None and self.weight.blocks == 1
        return self._load_for_block(self.weight.scales, jnp.int32(0)) if per_output else 1.0

    @property
    def _columns(self) -> pl.Slice:
        return pl.Slice(self.first, self.tiling.columns)

    @property
    def _tile_mask(self) -> Array | None:
        return None if self.in_range is None else self.in_range[:, None]

    @property
    def _block_words(self) -> int:
        return self.weight.values.shape[3] // self.weight.blocks

    def _load_for_block(self, stack: Any, block: Array) -> Float32[Array, "columns 1"]:
        """Loads each column's scale or zero point for one quantization block."""
        return load(stack.at[*self.matrix, self._columns, block], self.in_range)[:, None]

    def _load_for_words(self, stack: Any, start: Array) -> Float32[Array, "columns words"]:
        """Loads the scale or zero point of each word in the step that begins at word `start`."""
        run = math.gcd(self._block_words, self.tiling.words)
        blocks = lax.div(start + run * jnp.arange(self.tiling.words // run), self._block_words)[None]
        columns = self.first + jnp.arange(self.tiling.columns)[:, None]
        runs = load(stack.at[*self.matrix, columns, blocks], self._tile_mask, blocks < stack.shape[3])
        return jnp.broadcast_to(runs[..., None], (*runs.shape, run)).reshape(len(runs), -1)

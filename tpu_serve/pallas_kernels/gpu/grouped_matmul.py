"""The grouped matmul for GPUs.

Memory. The rows, sorted by group, and the whole stack of weights lie in HBM, both with the inputs innermost, as 8-bit
tensor cores want them. Triton pipelines tiles of both through shared memory, the weights still narrow. Where a word
holds several weights, those at each place in it are a plane, and the rows' inputs are dealt into planes to match, so
that unpacking moves nothing between threads.

Loops. The grid is (panel, visit, split): a panel of outputs, a tile of one group's rows that starts where the group
does, and a part of the inputs. It is as long as the worst routing needs. Spare programs end at once, so a group without
rows is never read. A program steps through the words of its part, and XLA adds the parts' sums, if there are several.
It computes the transpose, weights times rows: only the left operand may come from registers, where weights are widened,
and only the right one may be as narrow as a decode's few rows.

Scales. A block of whole steps is multiplied on its own, and its product is scaled, so the weights stay exact. Narrower
blocks would make the loads too short, so their weights are scaled first, and rounded to the activations' type.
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
from tpu_serve.operands.epilogue import Epilogue
from tpu_serve.operands.weight import Weight, reinterpret, round_rows
from tpu_serve.pallas_kernels.gpu.matmul_tiling import Tiling, choose_tiling
from tpu_serve.pallas_kernels.gpu.quantize_rows import quantize_rows
from tpu_serve.pallas_kernels.gpu.tiles import dot, find_visit, load, load_list, most_visits, store, within
from tpu_serve.pallas_kernels.gpu.unpacking import unpack

OVERFLOWING = range(2**31 + 1, 2**32 + 1)  # sizes at which Pallas addresses bytes by a signed 32-bit offset, wrongly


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
    halves, row_scales = epilogue.projections, None
    rows, outputs = len(x if sources is None else sources), weight.outputs // halves
    if weight.scheme.quantize_activations:
        if weight.scheme.dtype in card.fast_8bit and x.size not in OVERFLOWING:
            x, row_scales = quantize_rows(x, weight.scheme.dtype, interpret=interpret)
        else:
            x, row_scales = round_rows(x, weight.scheme.dtype)
    if _reads_pairs(weight, x.dtype, halves):  # XLA makes no copy for this
        weight = weight.replace(values=reinterpret(weight.values.reshape(*weight.values.shape[:3], -1, 2), jnp.int16))
    planes = x.reshape(len(x), weight.values.shape[3], -1).transpose(2, 0, 1)
    tiling = choose_tiling(planes, rows, weight, halves, rows_per_group, card)
    parts = pl.pallas_call(
        partial(_kernel, tiling, card, epilogue),
        name="grouped_matmul",
        out_shape=jax.ShapeDtypeStruct((tiling.splits, rows, outputs), jnp.float32 if tiling.splits > 1 else out_dtype),
        grid=(pl.cdiv(outputs, tiling.columns), most_visits(rows, weight.groups, tiling.rows), tiling.splits),
        compiler_params=plt.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages),
        interpret=interpret,
    )(group_sizes, sources, planes, row_scales, weight)
    return reduce(jnp.add, parts).astype(out_dtype)  # written out, the sum fuses with what follows


def _reads_pairs(weight: Weight, x_dtype: Any, halves: int) -> bool:
    """Triton fetches bytes that it must widen in half-size pieces. With two panels, that costs more than planes do."""
    pays = halves > 1 and x_dtype == jnp.bfloat16 and weight.inputs % (2 * weight.blocks) == 0
    return weight.values.dtype.itemsize == 1 and (pays or weight.values.size in OVERFLOWING)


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
    halves, steps = epilogue.projections, pl.cdiv(words, tiling.words) // tiling.splits

    @pl.when(first_row < end_row)
    def _if_in_use() -> None:
        rows = first_row + jnp.arange(tiling.rows)[:, None]
        ours = rows < end_row
        sources = rows if sources_ref is None else load(sources_ref.at[rows], ours)
        in_panel = within(first_column + jnp.arange(tiling.columns), outputs, tiling.columns)
        matrix = (weight.layer[...], group)  # type: ignore[index]
        panels = [
            _Panel(weight, matrix, half * outputs + first_column, in_panel, tiling, card) for half in range(halves)
        ]

        def step(index: Array, sums: list[Array]) -> list[Array]:
            start = (split * steps + index) * tiling.words
            word = start + jnp.arange(tiling.words)[None]
            in_row = within(word, words, tiling.words)
            x = [load(x_ref.at[jnp.int32(plane), sources, word], ours, in_row).T for plane in range(planes)]
            return [panel.add(total, x, start, in_row) for total, panel in zip(sums, panels, strict=True)]

        is_integer = x_ref.dtype == jnp.int8 and weight.blocks == 1
        zeros = jnp.zeros((tiling.columns, tiling.rows), jnp.int32 if is_integer else jnp.float32)
        # Asked for first, the scales arrive during the loop. After it, each program would wait for them.
        row_scales = 1.0 if row_scales_ref is None else load(row_scales_ref.at[sources, jnp.int32(0)], ours).T
        output_scales = [panel.output_scales() for panel in panels]
        sums = lax.fori_loop(0, steps, step, [zeros] * halves)
        y = epilogue.function(*(total * scales * row_scales for total, scales in zip(sums, output_scales, strict=True)))
        tile = out_ref.at[split, pl.ds(first_row, tiling.rows), pl.ds(first_column, tiling.columns)]
        store(tile, y.T, ours, in_panel)


@dataclass(frozen=True)
class _Panel:
    """Some outputs of one matrix."""

    weight: Weight  # of references
    matrix: tuple[Array, Array]
    first: Array
    in_range: Array | None
    tiling: Tiling
    card: Card

    def add(
        self,
        total: Shaped[Array, "columns rows"],
        x: list[Shaped[Array, "words rows"]],
        start: Array,
        in_row: Array | None,
    ) -> Shaped[Array, "columns rows"]:
        """Adds one step's product. A scale that serves a whole output is left to the caller."""
        weight, dtype = self.weight, x[0].dtype
        stored = weight.values.at[*self.matrix, self._columns, pl.ds(start, self.tiling.words)]
        words = load(stored, self._tile_mask, in_row)

        def product(matrices: list[Array], start: Array | int) -> Array:
            return sum(map(dot, matrices, x), start)  # type: ignore[return-value]

        is_narrow = weight.blocks > 1 and self._block_words % self.tiling.words
        if dtype.itemsize == 1 and (is_narrow or weight.zeros is not None):
            raise ValueError("8-bit activations need weights without zero points, in blocks of whole steps")
        if is_narrow:
            scales, zeros = (0 if it is None else self._by_word(it, start) for it in (weight.scales, weight.zeros))
            planes = unpack(words, weight.scheme.dtype, jnp.float32, self.card)
            return product([((plane - zeros) * scales).astype(dtype) for plane in planes], total)
        planes, block = unpack(words, weight.scheme.dtype, dtype, self.card), lax.div(start, self._block_words)
        if weight.zeros is not None:  # bfloat16 holds the difference of two bytes exactly
            zeros = self._of_block(weight.zeros, block).astype(dtype)
            planes = [plane - zeros for plane in planes]
        if weight.blocks == 1:
            return product(planes, total)
        return total + product(planes, 0) * self._of_block(weight.scales, block)

    def output_scales(self) -> Float32[Array, "columns 1"] | float:
        by_output = self.weight.scales is not None and self.weight.blocks == 1
        return self._of_block(self.weight.scales, jnp.int32(0)) if by_output else 1.0

    @property
    def _columns(self) -> pl.Slice:
        return pl.Slice(self.first, self.tiling.columns)

    @property
    def _tile_mask(self) -> Array | None:
        return None if self.in_range is None else self.in_range[:, None]

    @property
    def _block_words(self) -> int:
        return self.weight.values.shape[3] // self.weight.blocks

    def _of_block(self, stack: Any, block: Array) -> Float32[Array, "columns 1"]:
        return load(stack.at[*self.matrix, self._columns, block], self.in_range)[:, None]

    def _by_word(self, stack: Any, start: Array) -> Float32[Array, "columns words"]:
        run = math.gcd(self._block_words, self.tiling.words)
        blocks = lax.div(start + run * jnp.arange(self.tiling.words // run), self._block_words)[None]
        columns = self.first + jnp.arange(self.tiling.columns)[:, None]
        runs = load(stack.at[*self.matrix, columns, blocks], self._tile_mask, blocks < stack.shape[3])
        return jnp.broadcast_to(runs[..., None], (*runs.shape, run)).reshape(len(runs), -1)

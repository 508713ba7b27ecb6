"""A matrix as a file has it, in any format, read as plain [outputs, inputs] values, scales and zero points."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Int, Int8, Int32, Shaped

from tpu_serve.checkpoint.files.reading import Extent
from tpu_serve.checkpoint.files.tensors import Tensor
from tpu_serve.checkpoint.formats.encoding import Encoding
from tpu_serve.errors import CheckpointError

Shape = tuple[int, int, int]  # experts, outputs, inputs


class Packing(NamedTuple):
    """Unsigned numbers in int32 words, which stand for signed ones."""

    axis: int
    bits: int
    order: Sequence[int] | None
    short_by: int = 0

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    def unpack(self, words: Int32[np.ndarray, "_ _"]) -> Int8[np.ndarray, "_ _"]:
        if self.short_by:  # writers subtract from whole words, so a zero has borrowed from its neighbour
            words = words + np.int32(self.short_by * (2**32 - 1) // (2**self.bits - 1))
        codes = np.ascontiguousarray(words.swapaxes(self.axis, 1)).view(np.uint8)
        if self.bits == 4:
            pairs = codes.astype(np.uint16)
            codes = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
        if self.order:
            codes = codes.reshape(-1, self.per_word)[:, self.order].reshape(codes.shape)
        return (codes - 2 ** (self.bits - 1)).view(np.int8).swapaxes(self.axis, 1)


class Form(NamedTuple):
    shape: Shape
    transposed: bool = False
    packing: Packing | None = None

    @property
    def stored_shape(self) -> Shape:
        experts, *sides = self.shape
        if self.packing:
            sides[self.packing.axis] = -(-sides[self.packing.axis] // self.packing.per_word)
        return (experts, sides[1], sides[0]) if self.transposed else (experts, sides[0], sides[1])


class Grid(NamedTuple):
    """One tensor, and the form that it has."""

    tensor: Tensor
    form: Form

    def read(self, expert: int, rows: range, columns: range) -> Shaped[np.ndarray, "rows columns"]:
        elements, places, trim = self._locate(expert, rows, columns)
        block = self.tensor.flat(elements.start, elements.stop).reshape(-1, self.form.stored_shape[2])
        block = block[:, places.start : places.stop]
        block = block.T if self.form.transposed else block
        return self.form.packing.unpack(block)[trim] if self.form.packing else block

    def extents(self, expert: int, rows: range | None = None, columns: range | None = None) -> tuple[Extent, ...]:
        """What `read` reads. Unless they are given, the rows and the columns are all that there are."""
        _, height, width = self.form.shape
        elements, _, _ = self._locate(expert, rows or range(height), columns or range(width))
        return self.tensor.extents(elements.start, elements.stop)

    def _locate(self, expert: int, rows: range, columns: range) -> tuple[range, range, tuple[slice, ...]]:
        """The whole lines of the tensor that hold a block, its places in each, and its part of the unpacked words."""
        spans, trim, packing = [rows, columns], [slice(None), slice(None)], self.form.packing
        if packing:
            wanted = spans[packing.axis]
            spans[packing.axis] = range(wanted.start // packing.per_word, -(-wanted.stop // packing.per_word))
            trim[packing.axis] = slice(wanted.start % packing.per_word, wanted.start % packing.per_word + len(wanted))
        lines, places = reversed(spans) if self.form.transposed else spans
        experts, height, width = self.form.stored_shape
        first = expert % experts * height + lines.start  # one scale may serve all experts
        return range(first * width, (first + len(lines)) * width), places, tuple(trim)


@dataclass(frozen=True)
class StoredMatrix:
    values: Grid
    encoding: Encoding | None = None
    block: tuple[int, int] = (1, 1)  # the outputs and the inputs that share a scale
    scales: Grid | None = None
    zeros: Grid | None = None
    group_index: Tensor | None = None
    stray_bias: Tensor | None = None  # some GPTQ files give every module one

    @property
    def dtype(self) -> str:
        return self.encoding.dtype if self.encoding else self.values.tensor.dtype

    def extents(self, expert: int, rows: range, columns: range | None, verify: bool) -> tuple[Extent, ...]:
        """Those of a block's values, scales and zero points, and perhaps of what `verify` reads."""
        down = range(rows[0] // self.block[0], rows[-1] // self.block[0] + 1)
        found = self.values.extents(expert, rows, columns)
        found += self.scales.extents(expert, down) if self.scales else ()
        found += self.zeros.extents(expert, None if verify else down) if self.zeros else ()
        for tensor in filter(None, (self.group_index, self.stray_bias) if verify else ()):
            found += tensor.extents(0, tensor.size)
        return found

    def read_blocks(
        self, grid: Grid, expert: int, rows: range, columns: Int[np.ndarray, " blocks"]
    ) -> Float32[np.ndarray, "rows blocks"]:
        """The scales or the zero points that apply at these rows and columns."""
        down, across = np.array(rows) // self.block[0], columns // self.block[1]
        found = grid.read(expert, range(down[0], down[-1] + 1), range(across[0], across[-1] + 1)).astype(np.float32)
        if not np.isfinite(found).all():
            raise CheckpointError(f"{grid.tensor.name} holds NaN or infinity")
        if grid is self.scales and self.encoding and self.encoding.layout.scales_divide:
            if (np.abs(found) < np.finfo(np.float32).tiny).any():
                raise CheckpointError(f"{grid.tensor.name} holds zero, but config.json says that it divides")
            found = np.reciprocal(found)
        return found[down - down[0]][:, across - across[0]]

    def verify(self, expert: int) -> None:
        """The small tensors that are not loaded must hold what lets them be left out."""
        if self.zeros and self.encoding and self.encoding.symmetric:
            _, rows, columns = self.zeros.form.shape
            if self.zeros.read(expert, range(rows), range(columns)).astype(np.float32).any():
                raise CheckpointError(f"{self.zeros.tensor.name} is not all zero, but config.json says symmetric")
        if self.group_index:
            groups = self.group_index.whole()
            if (groups != np.arange(groups.shape[-1]) // self.block[1]).any() and (groups != -1).any():
                raise CheckpointError(f"{self.group_index.name} permutes the groups, which is not supported")
        if self.stray_bias and self.stray_bias.whole().any():
            raise CheckpointError(f"{self.stray_bias.name} is not all zero, but this model has no such bias")

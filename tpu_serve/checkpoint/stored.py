"""Reads a matrix from a checkpoint as [outputs, inputs] values, scales and zero points, whatever its format.

A `StoredMatrix` has one `TensorView` for each of those three. The view undoes the file's transposition and packing, so
in this module rows are always outputs and columns are always inputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int, Int8, Int32, Shaped

from tpu_serve.checkpoint.files.reading import Extent
from tpu_serve.checkpoint.files.tensors import Tensor
from tpu_serve.checkpoint.formats.encoding import Encoding
from tpu_serve.errors import CheckpointError
from tpu_serve.operands.weight import FP8, LIMITS

VALUES_QUANTIZED_AT_ONCE = 2**18  # few enough that the float32 temporaries stay in the CPU's cache

Shape = tuple[int, int, int]  # experts, outputs, inputs
Values = Shaped[np.ndarray, "rows columns"]
Scales = Float32[np.ndarray, "rows blocks"]


class Packing(NamedTuple):
    """How signed 4-bit or 8-bit integers are packed into int32 words, with 2 ** (bits - 1) added to each."""

    axis: int  # OUTPUTS or INPUTS
    bits: int
    order: Sequence[int] | None  # the position in a word of each integer; None means lowest bits first
    subtracted: int = 0  # from each integer, by the tool that wrote the file

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    def unpack(self, words: Int32[np.ndarray, "_ _"]) -> Int8[np.ndarray, "_ _"]:
        if self.subtracted:  # it was subtracted from whole words, so an integer that was 0 borrowed from its neighbour
            words = words + np.int32(self.subtracted * (2**32 - 1) // (2**self.bits - 1))
        codes = np.ascontiguousarray(words.swapaxes(self.axis, 1)).view(np.uint8)
        if self.bits == 4:
            pairs = codes.astype(np.uint16)
            codes = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
        if self.order:
            codes = codes.reshape(-1, self.per_word)[:, self.order].reshape(codes.shape)
        return (codes - 2 ** (self.bits - 1)).view(np.int8).swapaxes(self.axis, 1)


def shape_in_file(shape: Shape, transposed: bool, packing: Packing | None) -> Shape:
    """Returns the shape that an [experts, outputs, inputs] array has once it is packed and transposed."""
    experts, *sides = shape
    if packing:
        sides[packing.axis] = -(-sides[packing.axis] // packing.per_word)
    return (experts, sides[1], sides[0]) if transposed else (experts, sides[0], sides[1])


class TensorView(NamedTuple):
    """One tensor of a checkpoint, read as an unpacked [experts, outputs, inputs] array.

    A view with a single expert ignores the `expert` argument. It is either one expert's own tensor, or a scale that all
    experts share.
    """

    tensor: Tensor
    shape: Shape
    transposed: bool
    packing: Packing | None

    def read(self, expert: int, rows: range, columns: range) -> Values:
        elements, line_length, within_line, trim = self._locate(expert, rows, columns)
        array = self.tensor.flat(elements.start, elements.stop).reshape(-1, line_length)
        array = array[:, within_line.start : within_line.stop]
        array = array.T if self.transposed else array
        return self.packing.unpack(array)[trim] if self.packing else array

    def extents(self, expert: int, rows: range | None = None, columns: range | None = None) -> tuple[Extent, ...]:
        """Returns the byte ranges that `read` would read. By default they cover all rows and all columns."""
        _, height, width = self.shape
        elements = self._locate(expert, rows or range(height), columns or range(width))[0]
        return self.tensor.extents(elements.start, elements.stop)

    def _locate(self, expert: int, rows: range, columns: range) -> tuple[range, int, range, tuple[slice, ...]]:
        """Finds rows and columns in the file, where a line is one run of the tensor's last axis.

        Returns the elements of the whole lines that hold them, the length of a line, the part of each line that is
        needed, and the slices that drop the surplus integers after whole words have been unpacked.
        """
        spans, trim, packing = [rows, columns], [slice(None), slice(None)], self.packing
        if packing:
            span = spans[packing.axis]
            spans[packing.axis] = range(span.start // packing.per_word, -(-span.stop // packing.per_word))
            trim[packing.axis] = slice(span.start % packing.per_word, span.start % packing.per_word + len(span))
        lines, within_line = reversed(spans) if self.transposed else spans
        experts, height, width = shape_in_file(self.shape, self.transposed, packing)
        first = expert % experts * height + lines.start
        return range(first * width, (first + len(lines)) * width), width, within_line, tuple(trim)


@dataclass(frozen=True, slots=True)
class StoredMatrix:
    """The tensors that store one projection: of a dense layer, of one expert, or of all of a layer's fused experts."""

    values: TensorView
    first_row: int  # where the projection starts, in a tensor that holds several, such as gate and up
    encoding: Encoding | None = None  # None if it is not quantized
    block: tuple[int, int] = (1, 1)  # how many outputs and how many inputs share a scale
    scales: TensorView | None = None
    zeros: TensorView | None = None
    group_index: Tensor | None = None  # GPTQ's g_idx
    unused_bias: Tensor | None = None  # some GPTQ files give every module a bias, even where the model has none

    @property
    def dtype(self) -> str:
        return self.encoding.dtype if self.encoding else self.values.tensor.dtype

    def extents(self, expert: int, rows: range, columns: range | None, verify: bool) -> tuple[Extent, ...]:
        """Returns the byte ranges of these values, scales and zero points.

        If `verify` is true, it adds the ranges that the `verify` method reads.
        """
        block_rows = range(rows[0] // self.block[0], rows[-1] // self.block[0] + 1)
        extents = self.values.extents(expert, rows, columns)
        extents += self.scales.extents(expert, block_rows) if self.scales else ()
        extents += self.zeros.extents(expert, None if verify else block_rows) if self.zeros else ()
        for tensor in filter(None, (self.group_index, self.unused_bias) if verify else ()):
            extents += tensor.extents(0, tensor.size)
        return extents

    def verify(self, expert: int) -> None:
        """Checks that the small tensors which are not loaded have no effect on the result."""
        if self.zeros and self.encoding and self.encoding.symmetric:
            _, rows, columns = self.zeros.shape
            if self.zeros.read(expert, range(rows), range(columns)).astype(np.float32).any():
                raise CheckpointError(f"{self.zeros.tensor.name} is not all zero, but config.json says symmetric")
        if self.group_index:
            groups = self.group_index.read_all()
            if (groups != np.arange(groups.shape[-1]) // self.block[1]).any() and (groups != -1).any():
                raise CheckpointError(f"{self.group_index.name} permutes the groups, which is not supported")
        if self.unused_bias and self.unused_bias.read_all().any():
            raise CheckpointError(f"{self.unused_bias.name} is not all zero, but this model has no such bias")

    def read_values(self, expert: int, rows: range, columns: range) -> Values:
        values = self.values.read(expert, rows, columns)
        if self.dtype == FP8 and (values.view(np.uint8) | 0x80).max(initial=0) == 0xFF:  # NaN is 0x7F or 0xFF
            raise CheckpointError(f"{self.values.tensor.name} holds NaN")
        return values

    def read_scales(self, expert: int, rows: range, columns: Int[np.ndarray, " blocks"]) -> Scales:
        """Returns the factor that applies at each of these rows and columns, which is 1 in an unquantized matrix."""
        if not (self.scales and self.encoding):
            return np.ones((1, len(columns)), np.float32)
        return self._read_by_block(self.scales, expert, rows, columns, invert=self.encoding.scales_divide)

    def read_zeros(self, expert: int, rows: range, columns: Int[np.ndarray, " blocks"]) -> Scales:
        """Returns the zero point that applies at each of these rows and columns, which is 0 if none are stored."""
        if not self.zeros:
            return np.zeros((1, len(columns)), np.float32)
        return self._read_by_block(self.zeros, expert, rows, columns, invert=False)

    def _read_by_block(
        self, view: TensorView, expert: int, rows: range, columns: Int[np.ndarray, " blocks"], invert: bool
    ) -> Scales:
        down, across = np.array(rows) // self.block[0], columns // self.block[1]
        array = view.read(expert, range(down[0], down[-1] + 1), range(across[0], across[-1] + 1)).astype(np.float32)
        if not np.isfinite(array).all():
            raise CheckpointError(f"{view.tensor.name} holds NaN or infinity")
        if invert:
            if (np.abs(array) < np.finfo(np.float32).tiny).any():
                raise CheckpointError(f"{view.tensor.name} holds zero, but config.json says that it divides")
            array = np.reciprocal(array)
        return array[down - down[0]][:, across - across[0]]

    def read_and_quantize(self, expert: int, rows: range, dtype: str) -> tuple[Values, Scales]:
        """Reads rows of an unquantized matrix, and quantizes them to `dtype` with one scale for each row.

        It reads all columns, so that the result does not depend on how the matrix is then sharded.
        """
        weights = self.values.read(expert, rows, range(self.values.shape[2]))
        values, scales = np.empty(weights.shape, dtype), np.empty((len(weights), 1), np.float32)
        step = max(VALUES_QUANTIZED_AT_ONCE // weights.shape[1], 1)
        for start in range(0, len(weights), step):
            chunk = slice(start, start + step)
            values[chunk], scales[chunk] = _quantize(weights[chunk], dtype)
        if not np.isfinite(scales).all():
            raise CheckpointError(f"{self.values.tensor.name} holds NaN or infinity")
        return values, scales


def _quantize(weights: Float[np.ndarray, "rows columns"], dtype: str) -> tuple[Values, Scales]:
    """Quantizes symmetrically, with one scale for each row."""
    floats = weights.astype(np.float32)
    scales = np.maximum(np.maximum(floats.max(axis=1), -floats.min(axis=1)), 1e-30)[:, None] / np.float32(LIMITS[dtype])
    with np.errstate(invalid="ignore"):  # the caller refuses scales that are not finite
        floats /= scales
        return (np.rint(floats, out=floats) if dtype == "int8" else floats).astype(dtype), scales

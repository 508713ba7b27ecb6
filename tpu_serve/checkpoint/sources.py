"""A source is a weight that has been found but not read. It knows its form on the devices, and fills one's share."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from tpu_serve.checkpoint import numbers
from tpu_serve.checkpoint.files.reading import Extent, Task
from tpu_serve.checkpoint.files.tensors import FLOATS, Tensor
from tpu_serve.checkpoint.schemes import Storage
from tpu_serve.checkpoint.stored import StoredMatrix
from tpu_serve.errors import CheckpointError
from tpu_serve.models.weight_specs import CacheScalesSpec, MatrixSpec, VectorSpec
from tpu_serve.operands.weight import FP8, NIBBLES, Weight
from tpu_serve.sharding.mesh import sharded

VALUES_IN_A_TASK = 2**22
VALUES_AT_ONCE = 2**18  # keeps the temporaries of a conversion in the cache


class Piece(NamedTuple):
    """Where one projection of one expert lies."""

    matrix: StoredMatrix
    expert: int
    first_row: int


class _Target(NamedTuple):
    """Views of a device's buffers, by output."""

    values: np.ndarray
    scales: np.ndarray | None
    zeros: np.ndarray | None


@dataclass(frozen=True)
class MatrixSource:
    spec: MatrixSpec
    pieces: tuple[tuple[Piece, ...], ...]  # by part, then by expert; none for dummy weights
    storage: Storage

    def abstract(self, mesh: Mesh, layers: int) -> Weight:
        spec, storage = self.spec, self.storage
        groups = spec.experts.width if spec.experts else 1

        def array(inputs: tuple[int, ...], dtype: Any) -> Any:
            sides = (storage.outputs, inputs[0]) if storage.scheme.outputs_first else (*inputs, storage.outputs)
            output_axis, input_axis = (2, 3) if storage.scheme.outputs_first else (1 + len(sides), 2)
            axes = [(1, spec.experts), (output_axis, spec.parts[0].shard), (input_axis, spec.inputs)]
            split = next((axis for axis, share in axes if share and share.spans), None)
            return sharded(mesh, (layers, groups, *sides), dtype, split)

        values = array((storage.inputs // (NIBBLES if storage.scheme.dtype == "int4" else 1),), storage.buffer_dtype)
        scales = array((storage.blocks, 1), np.float32) if storage.blocks else None
        padding = storage.outputs - sum(part.shard.width for part in spec.parts)
        return Weight(values, scales, scales if storage.has_zeros else None, storage.scheme, padding=padding)

    def tasks(self, device: int, out: Any, layer: int) -> Iterator[Task]:
        """Together they fill one layer of a device's zeroed buffers."""
        columns, scheme = self.spec.inputs.span(device), self.storage.scheme
        values = out.values if scheme.dtype == "int4" else out.values.view(scheme.dtype)

        def by_output(array: np.ndarray | None, group: int) -> Any:
            if array is None or scheme.outputs_first:
                return None if array is None else array[layer, group]
            return array[layer, group].reshape(-1, self.storage.outputs).T

        step = max(VALUES_IN_A_TASK // self.spec.inputs.size, 1)
        for group, expert in enumerate(self.spec.experts.span(device) if self.spec.experts else [0]):
            whole, offset = [by_output(array, group) for array in (values, out.scales, out.zeros)], 0
            for part, pieces in zip(self.spec.parts, self.pieces, strict=True):
                span = part.shard.span(device) if columns else range(0)
                for done in range(0, len(span), step):
                    target = _Target(*(None if array is None else array[offset + done :] for array in whole))  # type: ignore[arg-type]
                    yield self._task(target, pieces[expert], span[done : done + step], columns, verify=not done)
                offset += part.shard.width

    def _task(self, target: _Target, piece: Piece, span: range, columns: range, verify: bool) -> Task:
        rows = range(piece.first_row + span.start, piece.first_row + span.stop)
        extents = piece.matrix.extents(piece.expert, rows, None if self._quantizes(piece) else columns, verify)
        return Task(partial(self._fill, target, piece, rows, columns, verify), extents)

    def _quantizes(self, piece: Piece) -> bool:
        return not piece.matrix.scales and self.storage.scheme.dtype not in FLOATS

    def _fill(self, target: _Target, piece: Piece, rows: range, columns: range, verify: bool) -> None:
        matrix, dtype = piece.matrix, self.storage.scheme.dtype
        if verify:
            matrix.verify(piece.expert)
        if not self._quantizes(piece):
            values, scales = matrix.values.read(piece.expert, rows, columns), self._scales(target, piece, rows, columns)
        else:
            values, scales = read_quantized(matrix, piece.expert, rows, dtype if dtype == "int8" else FP8)
            values = values[:, columns.start : columns.stop]
        if matrix.dtype == FP8 and numbers.has_fp8_nan(values):
            raise CheckpointError(f"{matrix.values.tensor.name} holds NaN")
        if dtype == "float8_e4m3b11fnuz":
            values, scales = numbers.to_e4m3b11(values, scales)
        values = numbers.pack_nibbles(values) if dtype == "int4" else values
        numbers.copy(target.values[: len(rows), : values.shape[1]], values)
        if target.scales is not None:
            target.scales[: len(rows), : scales.shape[1]] = scales

    def _scales(self, target: _Target, piece: Piece, rows: range, columns: range) -> np.ndarray:
        """It fills in the zero points too."""
        matrix = piece.matrix
        starts = np.array(columns[:: self.storage.inputs // max(self.storage.blocks, 1)])
        if target.zeros is not None and matrix.zeros:
            target.zeros[: len(rows), : len(starts)] = matrix.read_blocks(matrix.zeros, piece.expert, rows, starts)
        if matrix.scales:
            return matrix.read_blocks(matrix.scales, piece.expert, rows, starts)
        return np.ones((1, len(starts)), np.float32)


def read_quantized(matrix: StoredMatrix, expert: int, rows: range, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """Whole rows of a plain matrix, so that the result does not depend on how the devices then divide them."""
    plain = matrix.values.read(expert, rows, range(matrix.values.form.shape[2]))
    values, scales = np.empty(plain.shape, dtype), np.empty((len(plain), 1), np.float32)
    step = max(VALUES_AT_ONCE // plain.shape[1], 1)
    for start in range(0, len(plain), step):
        ours = slice(start, start + step)
        values[ours], scales[ours] = numbers.quantize(plain[ours], dtype)
    if not np.isfinite(scales).all():
        raise CheckpointError(f"{matrix.values.tensor.name} holds NaN or infinity")
    return values, scales


def _extents(tensors: Iterable[Tensor | None]) -> tuple[Extent, ...]:
    return tuple(extent for tensor in tensors if tensor for extent in tensor.extents(0, tensor.size))


@dataclass(frozen=True)
class VectorSource:
    spec: VectorSpec
    tensors: tuple[Tensor, ...]  # by part; none for dummy weights

    def abstract(self, mesh: Mesh, layers: int) -> jax.ShapeDtypeStruct:
        width = sum(part.shard.width for part in self.spec.parts)
        return sharded(mesh, (layers, width), np.float32, 1 if self.spec.parts[0].shard.spans else None)

    def tasks(self, device: int, out: np.ndarray, layer: int) -> Iterator[Task]:
        yield Task(partial(self._fill, out[layer], device), _extents(self.tensors))

    def _fill(self, out: np.ndarray, device: int) -> None:
        for part, tensor in zip(self.spec.parts, self.tensors, strict=True):
            span, first = part.shard.span(device), part.shard.size * part.places[0].part
            if span:
                out[: len(span)] = tensor.flat(first + span.start, first + span.stop)
            if not np.isfinite(out[: len(span)]).all():
                raise CheckpointError(f"{tensor.name} holds NaN or infinity")
            out = out[part.shard.width :]


@dataclass(frozen=True)
class CacheScalesSource:
    spec: CacheScalesSpec
    tensors: tuple[Tensor | None, ...]  # of the keys and of the values: a scale, or one for each head, or else 1

    def abstract(self, mesh: Mesh, layers: int) -> jax.ShapeDtypeStruct:
        return sharded(mesh, (layers, 2, self.spec.kv_heads.width), np.float32, 2)

    def tasks(self, device: int, out: np.ndarray, layer: int) -> Iterator[Task]:
        yield Task(partial(self._fill, out[layer], self.spec.kv_heads.span(device)), _extents(self.tensors))

    def _fill(self, out: np.ndarray, heads: range) -> None:
        out[...] = 1
        for row, tensor in zip(out, self.tensors, strict=True):
            if tensor:
                scales = np.broadcast_to(tensor.flat(0, tensor.size).astype(np.float32), self.spec.kv_heads.size)
                if not (np.isfinite(scales) & (scales > 0)).all():
                    raise CheckpointError(f"{tensor.name} is not a positive number")
                row[: len(heads)] = scales[heads.start : heads.stop]

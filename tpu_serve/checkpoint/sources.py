"""A source is a weight that has been found but not read. It knows its form on the devices, and reads one's share."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from tpu_serve.checkpoint import encoding
from tpu_serve.checkpoint.tensors import FLOATS, Tensor
from tpu_serve.errors import CheckpointError
from tpu_serve.sharding.mesh import sharded
from tpu_serve.sharding.specs import MatrixSpec, VectorSpec
from tpu_serve.weight import Scheme, Weight

ROWS_AT_ONCE = 512  # keeps the temporaries of a conversion in the cache


@dataclass(frozen=True)
class Piece:
    """Where one projection of one expert lies."""

    values: Tensor
    scales: Tensor | None
    expert: int | None  # its index, if the tensor holds all experts
    first_row: int

    def read(self, rows: range, dtype: str) -> tuple[encoding.Values, encoding.Scales | None]:
        """Whole rows, as values of `dtype`. Floats may be left in the file's type."""
        ours = slice(self.first_row + rows.start, self.first_row + rows.stop)
        values = self.values.mapped()[ours if self.expert is None else (self.expert, ours)]
        if dtype in FLOATS:
            return values, None
        if self.scales is None:
            values, scales = encoding.quantize(values, dtype if dtype == "int8" else "float8_e4m3fn")
        else:
            stored = self.scales.mapped()
            if self.expert is not None and stored.size > 1:
                stored = stored[self.expert]
            scales = np.broadcast_to(stored.ravel(), self.values.shape[-2])[ours].astype(np.float32)
        if not np.isfinite(scales).all():
            raise CheckpointError(f"{(self.scales or self.values).name} holds NaN or infinity")
        if dtype != "int8" and encoding.has_fp8_nan(values):
            raise CheckpointError(f"{self.values.name} holds NaN")
        return encoding.to_e4m3b11(values, scales) if dtype == "float8_e4m3b11fnuz" else (values, scales)


@dataclass(frozen=True)
class MatrixSource:
    spec: MatrixSpec
    pieces: tuple[tuple[Piece, ...], ...]  # by part, then by expert; none for dummy weights
    scheme: Scheme
    buffer_dtype: str
    alignment: int

    def abstract(self, mesh: Mesh, layers: int) -> Weight:
        groups, outputs, inputs = self._local_shape
        input_axis, output_axis = (3, 2) if self.scheme.outputs_first else (2, 3)
        shape = [layers, groups, 0, 0]
        shape[input_axis], shape[output_axis] = inputs, outputs
        split: int | None
        if self.spec.experts and self.spec.experts.spans:
            split, scales_split = 1, 1
        elif self.spec.parts[0].share.spans:
            split, scales_split = output_axis, 3
        else:
            split, scales_split = (input_axis if self.spec.inputs.spans else None), None
        scales = sharded(mesh, (layers, groups, 1, outputs), np.float32, scales_split)
        return self._weight(sharded(mesh, shape, self.buffer_dtype, split), scales)

    def read(self, device: int) -> Weight:
        groups, outputs, inputs = self._local_shape
        outputs_first = self.scheme.outputs_first
        values = np.zeros((1, groups, *((outputs, inputs) if outputs_first else (inputs, outputs))), self.scheme.dtype)
        scales = np.zeros((1, groups, 1, outputs), np.float32)
        by_output = values[0] if outputs_first else values[0].swapaxes(1, 2)
        columns = self.spec.inputs.span(device)
        for group, expert in enumerate(self.spec.experts.span(device) if self.spec.experts else [0]):
            offset = 0
            for part, pieces in zip(self.spec.parts, self.pieces, strict=True):
                span = part.share.span(device)
                for done in range(0, len(span), ROWS_AT_ONCE):
                    rows, row_scales = pieces[expert].read(span[done : done + ROWS_AT_ONCE], self.scheme.dtype)
                    target = slice(offset + done, offset + done + len(rows))
                    by_output[group, target, : len(columns)] = rows[:, columns.start : columns.stop]
                    if row_scales is not None:
                        scales[0, group, 0, target] = row_scales
                offset += part.share.width
        return self._weight(values.view(self.buffer_dtype), scales)

    @property
    def _outputs(self) -> int:
        return sum(part.share.width for part in self.spec.parts)

    @property
    def _padding(self) -> int:
        return -self._outputs % self.alignment

    @property
    def _local_shape(self) -> tuple[int, int, int]:
        groups = self.spec.experts.width if self.spec.experts else 1
        return groups, self._outputs + self._padding, self.spec.inputs.width

    def _weight(self, values: Any, scales: Any) -> Weight:
        return Weight(values, None if self.scheme.dtype in FLOATS else scales, self.scheme, padding=self._padding)


@dataclass(frozen=True)
class VectorSource:
    spec: VectorSpec
    tensors: tuple[Tensor, ...]  # by part; none for dummy weights

    def abstract(self, mesh: Mesh, layers: int) -> jax.ShapeDtypeStruct:
        width = sum(part.share.width for part in self.spec.parts)
        return sharded(mesh, (layers, width), np.float32, 1 if self.spec.parts[0].share.spans else None)

    def read(self, device: int) -> np.ndarray:
        parts = []
        for part, tensor in zip(self.spec.parts, self.tensors, strict=True):
            span = part.share.span(device)
            values = tensor.mapped()[span.start : span.stop].astype(np.float32)
            parts.append(np.pad(values, (0, part.share.width - len(span))))
        return np.concatenate(parts)[None]

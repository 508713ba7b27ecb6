"""Chooses each weight's layout on the devices, and fills a device's shard of it from the checkpoint.

A source is a weight whose tensors have been found but not yet read. Every kind of source has two methods:

- `abstract(mesh, layers)` returns the shapes, dtypes and shardings of a stack of `layers` such weights.
- `tasks(device, out, layer)` yields the tasks that fill one layer of `out`, that device's zeroed buffers on the host.

Filling is exact, except where the user asks for quantization or where a float is rounded to bfloat16.
"""

import math
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float32, Int8, Int32

from tpu_serve.backends.backend import Backend
from tpu_serve.checkpoint.files.reading import Extent, Task
from tpu_serve.checkpoint.files.tensors import FLOATS, Tensor
from tpu_serve.checkpoint.formats.encoding import Encoding
from tpu_serve.checkpoint.stored import Scales, StoredMatrix, Values
from tpu_serve.config import EngineConfig
from tpu_serve.devices.chips import LANES
from tpu_serve.errors import CheckpointError
from tpu_serve.models.weight_specs import CacheScalesSpec, MatrixSpec, VectorSpec
from tpu_serve.operands.ragged import round_up
from tpu_serve.operands.weight import FP8, LIMITS, NIBBLES, QUANTIZED_ON_LOAD, Scheme, Weight
from tpu_serve.sharding.mesh import sharded

MAX_VALUES_PER_TASK = 2**22

# Indexed by projection and then by expert. Fused experts repeat one matrix.
StoredMatrices = tuple[tuple[StoredMatrix, ...], ...]


class _Buffers(NamedTuple):
    """Views of a device's buffers for one expert, with one row for each output."""

    values: Values
    scales: Scales | None
    zeros: Scales | None


@dataclass(frozen=True)
class MatrixSource:
    """The source of one `Weight`: the stored matrices that it joins, and the layout that it has on the devices."""

    spec: MatrixSpec
    matrices: StoredMatrices  # empty for dummy weights
    scheme: Scheme
    buffer_dtype: str
    outputs: int  # on each device, including padding
    inputs: int  # on each device, including padding
    blocks: int  # the number of scales for each output, or 0 if there are none
    has_zeros: bool

    @classmethod
    def choose_layout(
        cls,
        spec: MatrixSpec,
        matrices: StoredMatrices,
        formats: Set[Encoding | str],
        quantize_to: str | None,
        config: EngineConfig,
        backend: Backend,
    ) -> "MatrixSource":
        """Returns a source with the one layout that can hold all of `matrices`.

        `formats` has the encoding of each quantized matrix and the dtype of each unquantized one. `quantize_to` is the
        `quantization` setting, if the weights are to be quantized while they load.
        """
        encodings = [each for each in formats if isinstance(each, Encoding)]
        dtypes = {each.dtype if isinstance(each, Encoding) else each for each in formats}
        if quantize_to and spec.role == "projection":
            dtype = QUANTIZED_ON_LOAD[quantize_to]
        elif dtypes <= {"int4", "int8"} or dtypes == {FP8}:
            dtype = max(dtypes)  # int8, where int4 and int8 are mixed
        else:  # bfloat16 holds every 4-bit and 8-bit value exactly, so it can also join matrices of different formats
            dtype = "float32" if config.dtype == "float32" and dtypes & {"float16", "float32"} else "bfloat16"

        has_zeros, block_size = not all(encoding.symmetric for encoding in encodings), _block_size(spec, encodings)
        whole_words = NIBBLES if block_size or has_zeros else 1
        inputs = round_up(spec.inputs.width, math.lcm(block_size or 1, whole_words, backend.input_multiple(dtype)))
        blocks = inputs // block_size if block_size else int(bool(encodings) or dtype in LIMITS)
        is_embedding = spec.role == "embedding"
        outputs = round_up(sum(part.shard.width for part in spec.parts), 1 if is_embedding else backend.alignment)

        fits_kernel = not has_zeros and not (block_size or 0) % LANES
        quantize_activations, reason = _quantizes_activations(dtype, encodings, fits_kernel, config, backend)
        scheme = Scheme(dtype, outputs_first=True) if is_embedding else backend.scheme(dtype, quantize_activations)
        if scheme.dtype != dtype:
            reason += "; the same values are held as e4m3b11, which it widens faster"
        elif encodings and dtype in FLOATS:
            reason = "its parts are stored in different formats, so they are widened"
        scheme = replace(scheme, reason=reason)
        return cls(spec, matrices, scheme, backend.buffer_dtype(scheme.dtype), outputs, inputs, blocks, has_zeros)

    def abstract(self, mesh: Mesh, layers: int) -> Weight:
        spec, scheme = self.spec, self.scheme
        groups = spec.experts.width if spec.experts else 1

        def array(inputs: tuple[int, ...], dtype: Any) -> Any:
            sides = (self.outputs, inputs[0]) if scheme.outputs_first else (*inputs, self.outputs)
            output_axis, input_axis = (2, 3) if scheme.outputs_first else (1 + len(sides), 2)
            axes = [(1, spec.experts), (output_axis, spec.parts[0].shard), (input_axis, spec.inputs)]
            split_axis = next((axis for axis, shard in axes if shard and shard.spans), None)
            return sharded(mesh, (layers, groups, *sides), dtype, split_axis)

        values = array((self.inputs // (NIBBLES if scheme.dtype == "int4" else 1),), self.buffer_dtype)
        scales = array((self.blocks, 1), np.float32) if self.blocks else None
        padding = self.outputs - sum(part.shard.width for part in spec.parts)
        return Weight(values, scales, scales if self.has_zeros else None, scheme, padding=padding)

    def tasks(self, device: int, out: Any, layer: int) -> Iterator[Task]:
        """Yields one task for each projection of each of the device's experts, or several if it is large."""
        spec, scheme = self.spec, self.scheme
        columns = spec.inputs.span(device)
        values = out.values if scheme.dtype == "int4" else out.values.view(scheme.dtype)

        def by_output(array: np.ndarray | None, group: int) -> Any:
            if array is None or scheme.outputs_first:
                return None if array is None else array[layer, group]
            return array[layer, group].reshape(-1, self.outputs).T

        step = max(MAX_VALUES_PER_TASK // spec.inputs.size, 1)
        for group, expert in enumerate(spec.experts.span(device) if spec.experts else [0]):
            arrays, offset = [by_output(array, group) for array in (values, out.scales, out.zeros)], 0
            for part, by_expert in zip(spec.parts, self.matrices, strict=True):
                matrix, span = by_expert[expert], part.shard.span(device) if columns else range(0)
                all_rows = range(matrix.first_row + span.start, matrix.first_row + span.stop)
                for start in range(0, len(all_rows), step):
                    rows, verify = all_rows[start : start + step], start == 0
                    target = _Buffers._make(None if array is None else array[offset + start :] for array in arrays)
                    extents = matrix.extents(expert, rows, None if self._quantizes(matrix) else columns, verify)
                    yield Task(partial(self._fill, target, matrix, expert, rows, columns, verify), extents)
                offset += part.shard.width

    def _quantizes(self, matrix: StoredMatrix) -> bool:
        """Returns whether this matrix is quantized while it loads."""
        return not matrix.scales and self.scheme.dtype not in FLOATS

    def _fill(
        self, target: _Buffers, matrix: StoredMatrix, expert: int, rows: range, columns: range, verify: bool
    ) -> None:
        """Reads these rows and columns, converts them to the device's dtype, and writes them at the top of `target`."""
        dtype = self.scheme.dtype
        if verify:
            matrix.verify(expert)
        if self._quantizes(matrix):
            values, scales = matrix.read_and_quantize(expert, rows, dtype if dtype == "int8" else FP8)
            values = values[:, columns.start : columns.stop]
        else:
            block_starts = np.array(columns[:: self.inputs // max(self.blocks, 1)])
            values, scales = matrix.read_values(expert, rows, columns), matrix.read_scales(expert, rows, block_starts)
            if target.zeros is not None:
                target.zeros[: len(rows), : len(block_starts)] = matrix.read_zeros(expert, rows, block_starts)
        if dtype == "float8_e4m3b11fnuz":
            values, scales = _to_e4m3b11(values, scales)
        elif dtype == "int4":
            values = _pack_int4(values)
        _copy(target.values[: len(rows), : values.shape[1]], values)
        if target.scales is not None:
            target.scales[: len(rows), : scales.shape[1]] = scales


def _block_size(spec: MatrixSpec, encodings: list[Encoding]) -> int | None:
    """Returns how many inputs share a scale on the devices, or None if all of an output's inputs do.

    If a device's shard starts inside a stored block, the devices use smaller blocks that repeat the stored scale.
    """
    sizes = [size for encoding in encodings if (size := encoding.block[1]) and size < spec.inputs.size]
    if not sizes:
        return None
    size = math.gcd(*sizes, *(span.start for span in spec.inputs.spans or () if span))
    if size % NIBBLES:
        name = spec.parts[0].places[0].name.format(expert=0)
        raise CheckpointError(
            f"{name} has scales for groups of {size} inputs, but kernels need a multiple of {NIBBLES}"
        )
    return size


def _quantizes_activations(
    dtype: str, encodings: list[Encoding], fits_kernel: bool, config: EngineConfig, backend: Backend
) -> tuple[bool, str]:
    """Returns whether activations are quantized to the weights' dtype, and the reason that the plan reports."""
    if dtype not in LIMITS:
        return False, "4-bit weights are widened in the kernel" if dtype == "int4" else "the weights are not quantized"
    if not fits_kernel:
        return False, f"8-bit activations need weights without zero points, in blocks of a multiple of {LANES}"
    if config.quantize_activations is not None:
        return config.quantize_activations, f"quantize_activations is {str(config.quantize_activations).lower()}"
    if config.dtype == "float32":
        return False, "float32 is the exact mode"
    if not encodings:
        return False, "quantization is for the weights only, unless quantize_activations is set"
    if not all(encoding.meant_for_8bit_activations for encoding in encodings):
        return False, "the checkpoint was not made for 8-bit activations"
    return backend.is_fast(dtype), backend.explain_speed(dtype)


def _to_e4m3b11(values: Values, scales: Scales) -> tuple[Values, Scales]:
    """Converts e4m3fn values to e4m3b11fnuz without loss.

    The same bytes, read with an exponent bias of 11, are worth exactly 1/16, so the scales grow by 16. Only -0 has no
    counterpart, and becomes 0.
    """
    codes = values.view(np.uint8)
    return np.where(codes == 0x80, np.uint8(0), codes).view("float8_e4m3b11fnuz"), scales * 16


def _pack_int4(values: Int8[np.ndarray, "rows columns"]) -> Int32[np.ndarray, "rows words"]:
    """Packs eight neighbouring inputs into each word, with the first in the lowest bits."""
    codes = np.zeros((len(values), round_up(values.shape[1], NIBBLES)), np.uint8)
    codes[:, : values.shape[1]] = values.view(np.uint8) & 15
    pairs = codes.view(np.uint16)
    return (pairs | pairs >> 4).astype(np.uint8).view(np.int32)


def _copy(target: Values, values: Values) -> None:
    """Copies `values` into `target`, casting them if the dtypes differ."""
    if target.dtype == values.dtype:  # numpy copies bfloat16 and FP8 one element at a time, but integers by the row
        target, values = (array.view(f"u{target.itemsize}") for array in (target, values))
    elif values.itemsize == 1 and target.itemsize > 1:
        values = values.astype(np.float32)  # some pairs of small dtypes have no direct cast
    target[...] = values


@dataclass(frozen=True)
class VectorSource:
    """The source of a vector, such as a bias or a norm's weight. On the devices it is float32."""

    spec: VectorSpec
    tensors: tuple[Tensor, ...]  # one for each part of the spec; empty for dummy weights

    def abstract(self, mesh: Mesh, layers: int) -> jax.ShapeDtypeStruct:
        width = sum(part.shard.width for part in self.spec.parts)
        return sharded(mesh, (layers, width), np.float32, 1 if self.spec.parts[0].shard.spans else None)

    def tasks(self, device: int, out: Float32[np.ndarray, "layers width"], layer: int) -> Iterator[Task]:
        yield Task(partial(self._fill, out[layer], device), _extents(self.tensors))

    def _fill(self, out: Float32[np.ndarray, " width"], device: int) -> None:
        for part, tensor in zip(self.spec.parts, self.tensors, strict=True):
            span, first = part.shard.span(device), part.shard.size * part.places[0].part
            if span:
                out[: len(span)] = tensor.flat(first + span.start, first + span.stop)
            if not np.isfinite(out[: len(span)]).all():
                raise CheckpointError(f"{tensor.name} holds NaN or infinity")
            out = out[part.shard.width :]


@dataclass(frozen=True)
class CacheScalesSource:
    """The source of an FP8 KV cache's scales. On the devices, each KV head has one for keys and one for values."""

    spec: CacheScalesSpec
    tensors: tuple[Tensor | None, ...]  # k_scale and v_scale, each a scalar or one for each head; None means 1

    def abstract(self, mesh: Mesh, layers: int) -> jax.ShapeDtypeStruct:
        return sharded(mesh, (layers, 2, self.spec.kv_heads.width), np.float32, 2)

    def tasks(self, device: int, out: Float32[np.ndarray, "layers 2 heads"], layer: int) -> Iterator[Task]:
        yield Task(partial(self._fill, out[layer], self.spec.kv_heads.span(device)), _extents(self.tensors))

    def _fill(self, out: Float32[np.ndarray, "2 heads"], heads: range) -> None:
        out[...] = 1
        for row, tensor in zip(out, self.tensors, strict=True):
            if tensor:
                scales = np.broadcast_to(tensor.flat(0, tensor.size).astype(np.float32), self.spec.kv_heads.size)
                if not (np.isfinite(scales) & (scales > 0)).all():
                    raise CheckpointError(f"{tensor.name} is not a positive number")
                row[: len(heads)] = scales[heads.start : heads.stop]


def _extents(tensors: Iterable[Tensor | None]) -> tuple[Extent, ...]:
    return tuple(extent for tensor in tensors if tensor for extent in tensor.extents(0, tensor.size))

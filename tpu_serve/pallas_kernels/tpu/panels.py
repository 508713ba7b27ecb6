"""The product of some rows and a panel, which is all the inputs of some of a matrix's columns, narrow, in VMEM.

Loops. MXU-wide strips of columns are widened, multiplied and scaled in turn, so that the vector work on one strip
overlaps the matmul of the next.

Scales. A block of whole lanes is multiplied on its own, and its product is scaled, so the weights stay exact. Narrower
blocks would leave the MXU mostly idle, so their weights are scaled first, and rounded to the activations' type.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Float32, Shaped

from tpu_serve.devices.chips import LANES, Chip
from tpu_serve.operands.epilogue import Epilogue
from tpu_serve.operands.weight import Weight, quantize_rows

MAX_COLUMNS = 2048  # the strips are unrolled


def arrays_of(weight: Weight, interpret: bool) -> list[Array]:
    """Pinned to HBM, or XLA would copy any stack that fits into VMEM, whole, for each layer."""
    arrays = [array for array in (weight.values, weight.scales, weight.zeros) if array is not None]
    return arrays if interpret else [pltpu.with_memory_space_constraint(array, pltpu.HBM) for array in arrays]


def column_bytes(weight: Weight, halves: int) -> int:
    of_blocks = sum(4 * weight.blocks for array in (weight.scales, weight.zeros) if array is not None)
    return halves * (weight.values.shape[2] * weight.values.dtype.itemsize + of_blocks)


def panel_columns(weight: Weight, halves: int, budget: int, chip: Chip) -> int:
    """The widest panel within the budget that divides a half's outputs, in whole MXU strips if there is one."""
    outputs = weight.outputs // halves
    if outputs % LANES:
        raise ValueError(f"weights must be padded to a multiple of {LANES} outputs, not {outputs}")
    widest = min(outputs, max(budget // column_bytes(weight, halves), chip.mxu_width), MAX_COLUMNS)
    widths = [width for width in range(LANES, widest + 1, LANES) if outputs % width == 0]
    return max(widths, key=lambda width: (width == outputs, width % chip.mxu_width == 0, width))


class PanelStream(NamedTuple):
    """A matrix's panels on their way from HBM, through two slots."""

    stacks: list[Any]  # refs of `arrays_of`
    buffers: list[Any]  # for each of them, [slots, halves, ..., columns]
    semaphores: Any

    @staticmethod
    def scratch(weight: Weight, halves: int, columns: int) -> tuple[list[Any], Any]:
        buffers = [pltpu.VMEM((2, halves, *own.shape[2:-1], columns), own.dtype) for own in arrays_of(weight, True)]
        return buffers, pltpu.SemaphoreType.DMA((2,))

    @property
    def panels(self) -> int:
        _, halves, _, width = self.buffers[0].shape
        return self.stacks[0].shape[-1] // (halves * width)

    def columns(self, panel: Any) -> Any:
        width = self.buffers[0].shape[-1]
        return pl.ds(panel * width if isinstance(panel, int) else pl.multiple_of(panel * width, LANES), width)

    def start(self, layer: Any, group: Any, panel: Any, slot: Any) -> None:
        for stack, buffer in zip(self.stacks, self.buffers, strict=True):
            for half in range(buffer.shape[1]):
                source = stack.at[layer, group, ..., self.columns(half * self.panels + panel)]
                pltpu.make_async_copy(source, buffer.at[slot, half], self.semaphores.at[slot]).start()

    def wait(self, slot: Any) -> list[list[Any]]:
        """Returns the halves. A semaphore counts bytes, so one wait does for both."""
        for buffer in self.buffers:
            pltpu.make_async_copy(buffer.at[slot], buffer.at[slot], self.semaphores.at[slot]).wait()
        return [[buffer.at[slot, half] for buffer in self.buffers] for half in range(self.buffers[0].shape[1])]


def strips(
    x: Float[Array, "rows inputs"],
    halves: Sequence[Sequence[Any]],
    epilogue: Epilogue,
    quantize_activations: bool,
    strip: int,
) -> Iterator[tuple[slice, Float32[Array, "rows strip"]]]:
    """A half is the refs of a panel's `arrays_of`. Two halves are a gate and an up projection."""
    row_scales, width = None, halves[0][0].shape[1]
    if quantize_activations:
        x, row_scales = quantize_rows(x, halves[0][0].dtype.name)
    for start in range(0, width, strip):
        columns = slice(start, min(start + strip, width))
        products = (_product(x, columns, *half) for half in halves)
        scaled = (product if row_scales is None else product * row_scales for product in products)
        yield columns, epilogue.function(*scaled)


def _product(
    x: Shaped[Array, "rows inputs"], columns: slice, values_ref: Any, scales_ref: Any = None, zeros_ref: Any = None
) -> Float32[Array, "rows strip"]:
    blocks = 1 if scales_ref is None else scales_ref.shape[0]

    def part(index: int, parts: int, length: int) -> slice:
        return slice(index * length // parts, (index + 1) * length // parts)

    def values(index: int, parts: int, dtype: Any) -> Array:
        stored = values_ref[part(index, parts, values_ref.shape[0]), columns]
        return (pltpu.bitcast(stored, jnp.int4) if stored.dtype == jnp.int32 else stored).astype(dtype)

    if blocks > 1 and x.shape[1] // blocks % LANES:
        wide = values(0, 1, jnp.float32)
        wide = wide.reshape(blocks, -1, wide.shape[1])
        wide = wide if zeros_ref is None else wide - zeros_ref[:, :, columns]
        return _dot(x, (wide * scales_ref[:, :, columns]).reshape(x.shape[1], -1).astype(x.dtype))

    def of_block(block: int) -> Array:
        weights = values(block, blocks, x.dtype)
        if zeros_ref is not None:  # bfloat16 holds the difference of two bytes exactly
            weights -= zeros_ref[block, :, columns].astype(x.dtype)
        y = _dot(x[:, part(block, blocks, x.shape[1])], weights)
        return y if scales_ref is None else y * scales_ref[block, :, columns]

    return reduce(jnp.add, map(of_block, range(blocks)))


def _dot(x: Shaped[Array, "rows inputs"], weights: Shaped[Array, "inputs strip"]) -> Float32[Array, "rows strip"]:
    return jnp.dot(
        x,
        weights,
        preferred_element_type=jnp.int32 if x.dtype == jnp.int8 else jnp.float32,
        precision=lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT,
    ).astype(jnp.float32)

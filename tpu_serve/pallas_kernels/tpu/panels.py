"""Multiplies rows by a panel of weights in VMEM. The TPU's grouped matmul and its fused experts both build on this.

Memory. A panel is a range of a matrix's output columns, with all of their inputs, in the type in which they are stored.
If the epilogue combines several projections, the panel has the same columns of each.

Loops. The panel goes in strips of columns as wide as the MXU. Each strip is widened, multiplied and scaled in turn, so
that the vector work on one strip overlaps the matmul of the next.

Scales. A quantization block of a multiple of 128 inputs is multiplied on its own and its product is scaled, so the
weights stay exact. Smaller blocks would leave the MXU mostly idle, so their weights are scaled first, and rounded to
the activations' type.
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
from tpu_serve.pallas_kernels.tpu.control import pin_to_hbm

MAX_COLUMNS = 2048  # limits the size of the code, since the loop over a panel's strips is unrolled


def weight_arrays(weight: Weight, interpret: bool) -> list[Array]:
    """Returns the weight's values, and its scales and zero points if it has them, as operands that stay in HBM."""
    arrays = (weight.values, weight.scales, weight.zeros)
    return [pin_to_hbm(array, interpret) for array in arrays if array is not None]


def column_bytes(weight: Weight, projections: int) -> int:
    """Returns the bytes that one column adds to a panel, over all projections."""
    scale_bytes = sum(4 * weight.blocks for array in (weight.scales, weight.zeros) if array is not None)
    return projections * (weight.values.shape[2] * weight.values.dtype.itemsize + scale_bytes)


def panel_columns(weight: Weight, projections: int, budget: int, chip: Chip) -> int:
    """Returns the width of a panel that divides a projection's outputs and, if possible, fits `budget` bytes.

    It prefers all the outputs, then the widest multiple of the MXU's width, and then the widest of the rest.
    """
    outputs = weight.outputs // projections
    if outputs % LANES:
        raise ValueError(f"weights must be padded to a multiple of {LANES} outputs, not {outputs}")
    widest = min(outputs, max(budget // column_bytes(weight, projections), chip.mxu_width), MAX_COLUMNS)
    widths = [width for width in range(LANES, widest + 1, LANES) if outputs % width == 0]
    return max(widths, key=lambda width: (width == outputs, width % chip.mxu_width == 0, width))


class PanelStream(NamedTuple):
    """Streams a weight's panels from HBM into two VMEM buffers, so that one arrives while the other is in use."""

    stacks: list[Any]  # the refs of `weight_arrays`
    buffers: list[Any]  # one for each stack, shaped [2, projections, ..., columns]
    semaphores: Any

    @staticmethod
    def scratch(weight: Weight, projections: int, columns: int) -> tuple[list[Any], Any]:
        """Returns the scratch shapes of `buffers` and `semaphores`."""
        stacks = weight_arrays(weight, interpret=True)
        buffers = [pltpu.VMEM((2, projections, *stack.shape[2:-1], columns), stack.dtype) for stack in stacks]
        return buffers, pltpu.SemaphoreType.DMA((2,))

    @property
    def panels(self) -> int:
        _, projections, _, width = self.buffers[0].shape
        return self.stacks[0].shape[-1] // (projections * width)

    def columns(self, panel: Any) -> Any:
        """Returns the slice of output columns that a panel covers."""
        width = self.buffers[0].shape[-1]
        return pl.ds(panel * width if isinstance(panel, int) else pl.multiple_of(panel * width, LANES), width)

    def start(self, layer: Any, group: Any, panel: Any, index: Any) -> None:
        """Starts to copy a panel of one group's matrix into the buffer `index`."""
        for stack, buffer in zip(self.stacks, self.buffers, strict=True):
            for projection in range(buffer.shape[1]):
                source = stack.at[layer, group, ..., self.columns(projection * self.panels + panel)]
                pltpu.make_async_copy(source, buffer.at[index, projection], self.semaphores.at[index]).start()

    def wait(self, index: Any) -> list[list[Any]]:
        """Waits for the panel in the buffer `index`, and returns each projection's refs."""
        for buffer in self.buffers:  # a semaphore counts bytes, so one wait covers all projections
            pltpu.make_async_copy(buffer.at[index], buffer.at[index], self.semaphores.at[index]).wait()
        projections = range(self.buffers[0].shape[1])
        return [[buffer.at[index, projection] for buffer in self.buffers] for projection in projections]


def multiply_in_strips(
    x: Float[Array, "rows inputs"],
    projections: Sequence[Sequence[Any]],
    epilogue: Epilogue,
    quantize_activations: bool,
    strip: int,
) -> Iterator[tuple[slice, Float32[Array, "rows strip"]]]:
    """Yields each strip's columns, and the epilogue of its products with `x`.

    Each of `projections` holds a panel's refs, in the order of `weight_arrays`.
    """
    row_scales, width = None, projections[0][0].shape[1]
    if quantize_activations:
        x, row_scales = quantize_rows(x, projections[0][0].dtype.name)
    for start in range(0, width, strip):
        columns = slice(start, min(start + strip, width))
        products = (_product(x, columns, *projection) for projection in projections)
        scaled = (product if row_scales is None else product * row_scales for product in products)
        yield columns, epilogue.function(*scaled)


def _product(
    x: Shaped[Array, "rows inputs"], columns: slice, values_ref: Any, scales_ref: Any = None, zeros_ref: Any = None
) -> Float32[Array, "rows strip"]:
    """Multiplies `x` by some columns of one projection, and applies their scales and zero points."""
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

    def block_product(block: int) -> Array:
        weights = values(block, blocks, x.dtype)
        if zeros_ref is not None:  # bfloat16 holds the difference of two bytes exactly
            weights -= zeros_ref[block, :, columns].astype(x.dtype)
        y = _dot(x[:, part(block, blocks, x.shape[1])], weights)
        return y if scales_ref is None else y * scales_ref[block, :, columns]

    return reduce(jnp.add, map(block_product, range(blocks)))


def _dot(x: Shaped[Array, "rows inputs"], weights: Shaped[Array, "inputs strip"]) -> Float32[Array, "rows strip"]:
    return jnp.dot(
        x,
        weights,
        preferred_element_type=jnp.int32 if x.dtype == jnp.int8 else jnp.float32,
        precision=lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT,
    ).astype(jnp.float32)

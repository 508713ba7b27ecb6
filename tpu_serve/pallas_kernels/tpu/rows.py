"""A matrix in VMEM whose rows are cheap to reach one by one, as well as in tiles.

In the usual layout a row's pieces lie 8 sublanes apart, so they collide in VMEM's banks, and finding them takes several
scalar instructions. Here each 128 columns lie whole, one after another, an odd number of sublanes apart: a row is one
strided access at the row's own index. Only 32-bit values can be addressed so.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Shaped, UInt32

from tpu_serve.devices.chips import LANES
from tpu_serve.operands.weight import reinterpret


def rows_scratch(rows: int, columns: int, dtype: Any) -> Any:
    return pltpu.VMEM((columns // LANES * (rows | 1), LANES), dtype)


class Rows(NamedTuple):
    ref: Any  # of `rows_scratch`
    rows: int

    @property
    def _stride(self) -> int:
        return self.rows | 1

    @property
    def _pieces(self) -> int:
        return self.ref.shape[0] // self._stride

    def row(self, index: Any) -> Any:
        """Indexes the ref, for a row as [columns / 128, 128]."""
        return pl.ds(index, self._pieces, stride=self._stride)

    def run(self, first: Any, count: int) -> Any:
        """The ref from one row on, so that the next rows' indexes are constants."""
        return self.ref.at[pl.ds(first, (self._pieces - 1) * self._stride + count)]

    def read(self, first: Any, count: int) -> Shaped[Array, "count columns"]:
        pieces = [self.ref[pl.ds(first + piece * self._stride, count)] for piece in range(self._pieces)]
        return jnp.concatenate(pieces, axis=1)

    def write(self, first: Any, values: Shaped[Array, "count width"], first_piece: Any = 0) -> None:
        start = first + first_piece * self._stride
        for piece, own in enumerate(jnp.split(values, values.shape[1] // LANES, axis=1)):
            self.ref[pl.ds(start + piece * self._stride, len(values))] = own


def to_words(x: Float[Array, "rows columns"]) -> UInt32[Array, "rows words"]:
    """Half of a bfloat16 row goes into the low bits, and the other half into the high."""
    bits = reinterpret(x.astype(jnp.float32), jnp.uint32)
    if x.dtype == jnp.float32:
        return bits
    low, high = jnp.split(bits, 2, axis=1)
    return low >> 16 | high


def as_packed(rows: Sequence[UInt32[Array, "pieces 128"]]) -> UInt32[Array, "_ 128"]:
    """From `to_words`, the rows that share a sublane of a tile: one of float32, or two of bfloat16."""
    if len(rows) == 1:
        return rows[0]
    (even, odd), low = rows, jnp.uint32(0xFFFF)
    return jnp.concatenate([even & low | odd << 16, even >> 16 | odd & ~low])

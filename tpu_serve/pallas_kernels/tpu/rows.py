"""A layout for a matrix in VMEM whose rows are cheap to access one at a time, as well as in tiles.

In the usual layout, the 128-column pieces of a row lie 8 sublanes apart, so they collide in VMEM's banks, and finding
them takes several scalar instructions. Here the matrix is cut into pieces of 128 columns, which are stacked an odd
number of sublanes apart. A row is then one strided access that starts at the row's index. Only 32-bit values can be
addressed in this way, so `to_words` and `pack_rows` convert narrower ones.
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
    """Returns the scratch shape of a matrix in this layout."""
    return pltpu.VMEM((columns // LANES * (rows | 1), LANES), dtype)


class Rows(NamedTuple):
    """A view of a buffer that `rows_scratch` describes."""

    ref: Any
    rows: int

    @property
    def _stride(self) -> int:
        return self.rows | 1

    @property
    def _pieces(self) -> int:
        return self.ref.shape[0] // self._stride

    def row(self, index: Any) -> Any:
        """Returns the index into the ref that selects one row, shaped [columns / 128, 128]."""
        return pl.ds(index, self._pieces, stride=self._stride)

    def from_row(self, first: Any, count: int) -> Any:
        """Returns a ref that starts at row `first`, in which the next `count` rows have constant indexes."""
        return self.ref.at[pl.ds(first, (self._pieces - 1) * self._stride + count)]

    def read(self, first: Any, count: int) -> Shaped[Array, "count columns"]:
        pieces = [self.ref[pl.ds(first + piece * self._stride, count)] for piece in range(self._pieces)]
        return jnp.concatenate(pieces, axis=1)

    def write(self, first: Any, values: Shaped[Array, "count width"], first_piece: Any = 0) -> None:
        """Stores `values` from row `first` and column `128 * first_piece` on."""
        start = first + first_piece * self._stride
        for piece, columns in enumerate(jnp.split(values, values.shape[1] // LANES, axis=1)):
            self.ref[pl.ds(start + piece * self._stride, len(values))] = columns


def to_words(x: Float[Array, "rows columns"]) -> UInt32[Array, "rows words"]:
    """Returns the rows as 32-bit words. A bfloat16 row's first half takes the low bits, and its second the high."""
    bits = reinterpret(x.astype(jnp.float32), jnp.uint32)
    if x.dtype == jnp.float32:
        return bits
    low, high = jnp.split(bits, 2, axis=1)
    return low >> 16 | high


def pack_rows(rows: Sequence[UInt32[Array, "pieces 128"]]) -> UInt32[Array, "_ 128"]:
    """Packs rows from `to_words` as a tile's sublane holds them: one row of float32, or two rows of bfloat16."""
    if len(rows) == 1:
        return rows[0]
    (even, odd), low = rows, jnp.uint32(0xFFFF)
    return jnp.concatenate([even & low | odd << 16, even >> 16 | odd & ~low])

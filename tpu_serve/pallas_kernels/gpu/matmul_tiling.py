"""The grouped matmul's tiles. The rules follow timings of Qwen3-30B-A3B's matrices on an H100."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Shaped

from tpu_serve.devices.cards import Card
from tpu_serve.operands.weight import Weight
from tpu_serve.pallas_kernels.gpu.tiles import MIN_TILE

MAX_TILE = 128
STEP_BYTES = 256  # of a column whose weights are multiplied as they are stored
NARROW = 32  # columns for two warps, which at a decode's few rows multiply widened weights faster than four do
# A program that has a core to itself must keep all of that core's loads in flight, so it gets more of both.
STAGES, STAGES_ALONE = 3, 6
SHARED_MEMORY, SHARED_MEMORY_ALONE = 0.55, 0.9
# A dense layer's decode has too few warps to widen its weights in time, so its inputs are split among programs.
SPLITS, BUSY_COLUMNS = 4, 64  # a core with that many columns needs no split


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    words: int  # of a column, in one step
    warps: int
    stages: int
    splits: int  # they divide a column's steps


def choose_tiling(
    x: Shaped[Array, "planes tokens words"], all_rows: int, weight: Weight, halves: int, rows_per_group: int, card: Card
) -> Tiling:
    planes, word_bytes = len(x), weight.values.dtype.itemsize
    widened, exact = planes * x.dtype.itemsize > word_bytes, x.dtype == jnp.float32
    most = MAX_TILE // 4 if exact else MAX_TILE  # exact products have no tensor cores

    expected = min(rows_per_group * 3 // 2, all_rows)  # routing is uneven
    most_rows = most // halves if widened or weight.blocks > 1 else most  # both need registers of their own
    rows = min(max(pl.next_power_of_2(expected), MIN_TILE), most_rows)
    columns = most if rows > 32 and halves == 1 and not widened else most // 2
    crowded = planes > 1 and card.has_tensor_memory  # which a sum for each plane exceeds; narrow panels do without it
    if crowded or (widened and rows == MIN_TILE):
        columns = min(columns, NARROW)
    is_dense_decode = weight.groups == halves == 1 and rows <= NARROW
    splits = SPLITS if is_dense_decode and widened and weight.outputs < BUSY_COLUMNS * card.cores else 1

    def programs() -> int:
        visits = min(weight.groups, all_rows) * pl.cdiv(rows_per_group, rows)
        return visits * pl.cdiv(weight.outputs // halves, columns) * splits

    least_columns = min(columns, NARROW) if widened else MIN_TILE
    while programs() < card.cores // 2 and (rows > MIN_TILE or columns > least_columns):  # too few for the bandwidth
        rows, columns = (rows, columns // 2) if columns >= rows and columns > least_columns else (rows // 2, columns)

    alone = programs() <= card.cores and weight.groups == 1
    words = (MAX_TILE if widened else STEP_BYTES // word_bytes) * (2 if alone else 1)
    if exact or weight.blocks > 1 or weight.scheme.dtype == "int4":  # a usual block is then a whole step
        words = most // planes
    least_words = max(MIN_TILE * 2 // x.dtype.itemsize, MIN_TILE)
    words = max(min(words, pl.next_power_of_2(x.shape[2])), least_words)

    stage_bytes = planes * rows * x.dtype.itemsize + halves * columns * word_bytes  # for each word
    budget = int(card.shared_bytes * (SHARED_MEMORY_ALONE if alone else SHARED_MEMORY))
    while words * stage_bytes * STAGES > budget and words > least_words:
        words //= 2
    stages = min(max(budget // (words * stage_bytes), 2), STAGES_ALONE if alone else STAGES)
    warps = 2 if widened and columns == NARROW and rows <= NARROW else 8 if columns > 64 else 4
    return Tiling(rows, columns, words, warps, stages, math.gcd(splits, pl.cdiv(x.shape[2], words)))

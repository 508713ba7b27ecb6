"""Chooses the tiles of the GPU's grouped matmul. The rules follow timings of Qwen3-30B-A3B's matrices on an H100."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Shaped

from tpu_serve.devices.cards import Card
from tpu_serve.operands.weight import Weight
from tpu_serve.pallas_kernels.gpu.tiles import MIN_TILE

MAX_TILE = 128
STEP_BYTES = 256  # the bytes of a column that one step loads, if the weights are multiplied as they are stored
# With a decode's few rows, two warps on a panel this narrow multiply widened weights faster than four warps do.
NARROW_TILE = 32
# A program that is alone on its core must keep all of that core's loads in flight. It therefore gets more pipeline
# stages, and a larger fraction of the shared memory.
STAGES, STAGES_ALONE = 3, 6
SHARED_MEMORY, SHARED_MEMORY_ALONE = 0.55, 0.9
# A dense layer's decode has too few warps to widen its weights in time, so its inputs are split among programs, unless
# every core already has `BUSY_COLUMNS` columns.
SPLITS, BUSY_COLUMNS = 4, 64


@dataclass(frozen=True)
class Tiling:
    """The tile that one program computes, and how Triton runs that program."""

    rows: int
    columns: int
    words: int  # the stored words of a column that one step loads
    warps: int
    stages: int
    splits: int  # the number of programs among which a column's steps are divided


def choose_tiling(
    x: Shaped[Array, "planes tokens words"],
    all_rows: int,
    weight: Weight,
    projections: int,
    rows_per_group: int,
    card: Card,
) -> Tiling:
    """Returns tiles that suit the expected group size, keep the cores busy, and fit in shared memory."""
    planes, word_bytes = len(x), weight.values.dtype.itemsize
    widened, is_float32 = planes * x.dtype.itemsize > word_bytes, x.dtype == jnp.float32
    max_tile = MAX_TILE // 4 if is_float32 else MAX_TILE  # full float32 products do not run on tensor cores

    expected = min(rows_per_group * 3 // 2, all_rows)  # routing is uneven
    # Widening and block scales need extra registers for each projection, which leaves room for fewer rows.
    max_rows = max_tile // pl.next_power_of_2(projections) if widened or weight.blocks > 1 else max_tile
    rows = max(min(pl.next_power_of_2(expected), max_rows), MIN_TILE)
    columns = max_tile if rows > 32 and projections == 1 and not widened else max_tile // 2
    # An accumulator for each plane would overflow tensor memory, which narrow panels do not use.
    exceeds_tensor_memory = planes > 1 and card.has_tensor_memory
    if exceeds_tensor_memory or (widened and rows == MIN_TILE):
        columns = min(columns, NARROW_TILE)
    is_dense_decode = weight.groups == projections == 1 and rows <= NARROW_TILE
    splits = SPLITS if is_dense_decode and widened and weight.outputs < BUSY_COLUMNS * card.cores else 1

    def programs() -> int:
        visits = min(weight.groups, all_rows) * pl.cdiv(rows_per_group, rows)
        return visits * pl.cdiv(weight.outputs // projections, columns) * splits

    min_columns = min(columns, NARROW_TILE) if widened else MIN_TILE
    # Shrink the tiles while there are too few programs to use the memory bandwidth.
    while programs() < card.cores // 2 and (rows > MIN_TILE or columns > min_columns):
        rows, columns = (rows, columns // 2) if columns >= rows and columns > min_columns else (rows // 2, columns)

    alone = programs() <= card.cores and weight.groups == 1
    words = (MAX_TILE if widened else STEP_BYTES // word_bytes) * (2 if alone else 1)
    if is_float32 or weight.blocks > 1 or weight.scheme.dtype == "int4":  # a usual quantization block is then one step
        words = max_tile // planes
    min_words = max(MIN_TILE * 2 // x.dtype.itemsize, MIN_TILE)
    words = max(min(words, pl.next_power_of_2(x.shape[2])), min_words)

    stage_bytes = planes * rows * x.dtype.itemsize + projections * columns * word_bytes  # per word of a step
    budget = int(card.shared_bytes * (SHARED_MEMORY_ALONE if alone else SHARED_MEMORY))
    while words * stage_bytes * STAGES > budget and words > min_words:
        words //= 2
    stages = min(max(budget // (words * stage_bytes), 2), STAGES_ALONE if alone else STAGES)
    warps = 2 if widened and columns == NARROW_TILE and rows <= NARROW_TILE else 8 if columns > 64 else 4
    return Tiling(rows, columns, words, warps, stages, math.gcd(splits, pl.cdiv(x.shape[2], words)))

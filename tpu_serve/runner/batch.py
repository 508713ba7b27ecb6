"""A step's inputs, packed into the one buffer that goes to the devices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int32

from tpu_serve.pallas_kernels.ragged import RaggedBatch
from tpu_serve.runner.sampling import DRAW_DTYPES, Draws


class Work(NamedTuple):
    """One sequence's part of a step: a chunk of its prompt, or its latest token."""

    tokens: Sequence[int]
    start: int  # the position of the first of them
    pages: Sequence[int]
    draw: tuple[float, ...] | None  # a row of `Draws`, if a token is to be sampled after the last
    targets: Sequence[int] = ()  # prompt tokens to score, each of which follows one of `tokens`
    first_scored: int = 0  # the index in `tokens` of the one that precedes the first target
    top_count: int = 0  # likeliest tokens to report with each target
    position_shifts: Int32[np.ndarray, "tokens 3"] | None = None  # if the sequence has images
    features: Sequence[tuple[int, np.ndarray]] = ()  # of the images among `tokens`, each with the index of its first


class Batch(NamedTuple):
    tokens: Int32[Array, " tokens"]
    ragged: RaggedBatch
    draw_count: Int32[Array, ""]
    draw_rows: Int32[Array, " sequences"]  # on the token axis
    draws: Draws
    target_count: Int32[Array, ""]
    target_rows: Int32[Array, " tokens"]
    targets: Int32[Array, " tokens"]
    target_top_counts: Int32[Array, " tokens"]
    is_image: Int32[Array, " tokens"] | None
    position_shifts: Int32[Array, "tokens 3"] | None


@dataclass(frozen=True)
class BatchLayout:
    tokens: int
    sequences: int
    pages_per_sequence: int
    has_images: bool

    def fields(self) -> Batch:
        def field(*shape: int, dtype: str = "int32") -> Any:
            return jax.ShapeDtypeStruct(shape, dtype)

        tokens, sequences = field(self.tokens), field(self.sequences)
        ragged = RaggedBatch(field(self.sequences + 1), sequences, field(self.sequences, self.pages_per_sequence))
        draws = Draws(*(field(self.sequences, dtype=dtype) for dtype in DRAW_DTYPES))
        images = (tokens, field(self.tokens, 3)) if self.has_images else (None, None)
        return Batch(tokens, ragged, field(), sequences, draws, field(), tokens, tokens, tokens, *images)

    @property
    def size(self) -> int:
        return sum(field.size for field in jax.tree.leaves(self.fields()))

    def unpack(self, buffer: Any) -> Any:
        """The batch in a buffer: as views if it is numpy's, and as traced slices inside the step."""
        fields, structure = jax.tree.flatten(self.fields())
        views, start = [], 0
        for field in fields:
            views.append(buffer[start : start + field.size].view(field.dtype).reshape(field.shape))
            start += field.size
        return jax.tree.unflatten(structure, views)

    def pack(self, works: Sequence[Work]) -> Int32[np.ndarray, " size"]:
        buffer = np.zeros(self.size, np.int32)
        batch = self.unpack(buffer)
        offset = scored = 0
        draws, draw_rows = [], []
        for i, work in enumerate(works):
            end = offset + len(work.tokens)
            batch.tokens[offset:end] = work.tokens
            batch.ragged.query_offsets[i] = offset
            batch.ragged.lengths[i] = work.start + len(work.tokens)
            batch.ragged.page_table[i, : len(work.pages)] = work.pages
            if work.draw:
                draws.append(work.draw)
                draw_rows.append(end - 1)
            if work.targets:
                ours = slice(scored, scored := scored + len(work.targets))
                batch.target_rows[ours] = offset + work.first_scored + np.arange(len(work.targets))
                batch.targets[ours], batch.target_top_counts[ours] = work.targets, work.top_count
            if work.position_shifts is not None:
                batch.position_shifts[offset:end] = work.position_shifts
            for first, features in work.features:
                batch.is_image[offset + first :][: features.shape[1]] = 1
            offset = end
        batch.ragged.query_offsets[len(works) :] = offset
        batch.draw_count[...], batch.target_count[...] = len(draws), scored
        batch.draw_rows[: len(draws)] = draw_rows
        for column, values in zip(batch.draws, zip(*draws, strict=True), strict=False):
            column[: len(draws)] = values
        return buffer

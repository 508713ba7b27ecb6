"""A step's inputs, packed into the one buffer that goes to the devices."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int32

from tpu_serve.operands.ragged import RaggedBatch
from tpu_serve.runner.sampling import DRAW_DTYPES, NO_TOKEN, Assumed, Draws


class Work(NamedTuple):
    """One sequence's part of a step: a chunk of its prompt, or its latest token, and perhaps a draft."""

    tokens: Sequence[int]
    start: int  # the position of the first of them
    pages: "array[int]"
    draw: bytes | None  # a row of `Draws`, if a token is to be sampled after the last that is sure
    drawn_position: int = 0  # that token's, in the output
    draft: Sequence[int] = ()  # the last of `tokens`, which are guesses; one more token is sampled after each
    targets: Sequence[int] = ()  # prompt tokens to score, each of which follows one of `tokens`
    first_scored: int = 0  # the index in `tokens` of the one that precedes the first target
    top_count: int = 0  # likeliest tokens to report with each target
    position_shifts: Int32[np.ndarray, "tokens 3"] | None = None  # if the sequence has images
    features: Sequence[tuple[int, np.ndarray]] = ()  # of the images among `tokens`, each with the index of its first


class Asks(NamedTuple):
    """What is wanted of the head."""

    draw_count: Int32[Array, ""]
    draw_rows: Int32[Array, " draws"]  # on the token axis
    draws: Draws
    assumed: Assumed | None
    target_count: Int32[Array, ""]
    target_rows: Int32[Array, " tokens"]
    targets: Int32[Array, " tokens"]
    target_top_counts: Int32[Array, " tokens"]


class Batch(NamedTuple):
    tokens: Int32[Array, " tokens"]
    ragged: RaggedBatch
    is_image: Int32[Array, " tokens"] | None
    position_shifts: Int32[Array, "tokens 3"] | None
    asks: Int32[Array, " size"]  # still packed, as a step only hands them on


class _Layout(ABC):
    """Packing goes by columns where it can, since numpy takes long to assign one element."""

    @abstractmethod
    def fields(self) -> Any: ...

    @cached_property
    def _flat(self) -> tuple[list[jax.ShapeDtypeStruct], Any]:
        return jax.tree.flatten(self.fields())

    @cached_property
    def size(self) -> int:
        return sum(field.size for field in self._flat[0])

    def unpack(self, buffer: Any) -> Any:
        """The fields in a buffer: as views if it is numpy's, and as traced slices inside a program."""
        fields, structure = self._flat
        views, start = [], 0
        for field in fields:
            views.append(buffer[start : start + field.size].view(field.dtype).reshape(field.shape))
            start += field.size
        return jax.tree.unflatten(structure, views)


@dataclass(frozen=True)
class AsksLayout(_Layout):
    tokens: int
    draws: int
    draft_tokens: int

    def fields(self) -> Asks:
        draws = Draws(*(_field(self.draws, dtype=dtype) for dtype in DRAW_DTYPES))
        assumed = _field(self.draws, self.draft_tokens) if self.draft_tokens else None
        return Asks(_field(), _field(self.draws), draws, assumed, _field(), *[_field(self.tokens)] * 3)

    def pack_into(
        self,
        buffer: Any,
        works: Sequence[Work],
        ends: Int32[np.ndarray, " works"],
        tokens: Int32[np.ndarray, " tokens"],
    ) -> None:
        asks, drawing = self.unpack(buffer), [index for index, work in enumerate(works) if work.draw]
        joined = b"".join([work.draw for work in works if work.draw])
        rows = np.frombuffer(joined, np.int32).reshape(-1, len(DRAW_DTYPES))
        places, positions = ends[drawing] - 1, np.array([work.drawn_position for work in works if work.draw], int)
        if self.draft_tokens:
            drafted = np.array([len(work.draft) for work in works if work.draw], int)
            owner = np.arange(len(rows)).repeat(1 + drafted)
            depth = np.arange(len(owner)) - owner.searchsorted(owner)  # the drafted tokens up to each row
            rows, places, positions = rows[owner], (places - drafted)[owner] + depth, positions[owner] + depth
            back = np.arange(self.draft_tokens)
            before = tokens.take(places[:, None] - back, mode="clip")
            asks.assumed[: len(rows)] = np.where(back < depth[:, None], before, NO_TOKEN)
        asks.draw_count[...], asks.draw_rows[: len(rows)] = len(rows), places
        for column, values in zip(asks.draws, rows.T, strict=True):
            column.view(np.int32)[: len(rows)] = values
        asks.draws.position[: len(rows)] = positions

        scored = 0
        for index, work in enumerate(works):
            if work.targets:
                ours = slice(scored, scored := scored + len(work.targets))
                first = ends[index] - len(work.tokens) + work.first_scored
                asks.target_rows[ours] = first + np.arange(len(work.targets))
                asks.targets[ours], asks.target_top_counts[ours] = work.targets, work.top_count
        asks.target_count[...] = scored


@dataclass(frozen=True)
class BatchLayout(_Layout):
    tokens: int
    sequences: int
    pages_per_sequence: int
    has_images: bool
    asks: AsksLayout

    def fields(self) -> Batch:
        tokens, sequences = _field(self.tokens), self.sequences
        ragged = RaggedBatch(_field(sequences + 1), _field(sequences), _field(sequences, self.pages_per_sequence))
        is_image, shifts = (tokens, _field(self.tokens, 3)) if self.has_images else (None, None)
        return Batch(tokens, ragged, is_image, shifts, _field(self.asks.size))

    def pack(self, works: Sequence[Work]) -> Int32[np.ndarray, " size"]:
        buffer = np.zeros(self.size, np.int32)
        batch, count = self.unpack(buffer), len(works)
        tokens, starts, pages, *_ = zip(*works, strict=True)
        sizes = np.fromiter(map(len, tokens), np.int32, count)
        ends = sizes.cumsum()
        batch.tokens[: ends[-1]] = list(chain.from_iterable(tokens))
        batch.ragged.query_offsets[1 : count + 1], batch.ragged.query_offsets[count:] = ends, ends[-1]
        batch.ragged.lengths[:count] = sizes + starts
        table = batch.ragged.page_table.ravel().data
        for first, own in zip(range(0, len(table), self.pages_per_sequence), pages, strict=False):
            table[first : first + len(own)] = own
        self.asks.pack_into(batch.asks, works, ends, batch.tokens)
        for work, offset in zip(works, ends - sizes, strict=True) if self.has_images else ():
            if work.position_shifts is not None:
                batch.position_shifts[offset:][: len(work.tokens)] = work.position_shifts
            for first, features in work.features:
                batch.is_image[offset + first :][: features.shape[1]] = 1
        return buffer


def _field(*shape: int, dtype: str = "int32") -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)

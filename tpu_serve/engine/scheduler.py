"""Decides which tokens each step computes. It touches no device.

A sequence has no phase, only a count of computed tokens: a prompt's chunk, a decode and the recomputation after a
preemption are all the next tokens that are not yet computed. The oldest sequence goes first and is preempted last.

With pipeline stages, several steps are in flight. Each stage runs them in order, so a later step may read or reuse an
earlier one's pages at once. Only a token that is yet to be sampled must be waited for.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from tpu_serve.engine.page_pool import PagePool, first_key, page_key


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    salt: bytes = b""  # only sequences with the same salt share pages
    marks: Mapping[int, bytes] = field(default_factory=dict)  # by position, what the tokens from there do not show
    computed: int = 0
    pages: list[int] = field(default_factory=list)
    page_keys: list[bytes] = field(default_factory=list)
    slot: int | None = None  # its row in the devices' per-sequence state, while it runs
    in_flight: int = 0  # its chunks that are scheduled, but not yet completed
    cached_tokens: int | None = None  # how many the prefix cache supplied when it first ran

    @property
    def skippable(self) -> int:
        """How many tokens may come from the prefix cache. The last must run, for its logits."""
        return len(self.tokens) - 1


S = TypeVar("S", bound=Sequence)


class Chunk(NamedTuple, Generic[S]):
    sequence: S
    start: int
    end: int
    admitted: bool  # the sequence has just been given its slot


class Scheduler(Generic[S]):
    """The pool must be able to hold the longest sequence alone."""

    def __init__(
        self, pages: int, page_size: int, max_sequences: int, max_tokens: int, prefix_caching: bool, stages: int = 1
    ) -> None:
        self.pool = PagePool(pages)
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self.preemptions = 0
        self._free_slots = list(range(max_sequences))
        self._page_size, self._max_tokens, self._prefix_caching = page_size, max_tokens, prefix_caching
        self._stages = stages

    def add(self, sequence: S) -> None:
        """Takes a sequence that is new, or that a discarded scheduler held."""
        sequence.computed, sequence.pages, sequence.slot, sequence.in_flight = 0, [], None, 0
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        if sequence.slot is None:
            self.waiting.remove(sequence)
        else:
            self._stop(sequence, sequence.slot)

    def schedule(self) -> list[Chunk[S]]:
        """The next step. Its tokens count as computed from here on, so the caller must run it, and complete it."""
        chunks: list[Chunk[S]] = []
        budget, preemptions, next_up = self._max_tokens, self.preemptions, 0
        share = self._share()
        while budget and len(chunks) < share:
            admitted = next_up >= len(self.running)
            if admitted and (self.preemptions > preemptions or not self._admit()):
                break
            sequence = self.running[next_up]
            if not self._grow(sequence):
                self._preempt_youngest()
                continue
            next_up += 1
            if (start := sequence.computed) == len(sequence.tokens):
                continue
            sequence.computed = min(len(sequence.tokens), start + budget)
            sequence.in_flight += 1
            budget -= sequence.computed - start
            chunks.append(Chunk(sequence, start, sequence.computed, admitted))
            # Writes come before reads within a step, so even this step's sequences may share these pages.
            for index, key in enumerate(self._keys(sequence, start, sequence.computed), start // self._page_size):
                self.pool.publish(sequence.pages[index], key)
        return chunks

    def complete(self, chunks: list[Chunk[S]]) -> None:
        for chunk in chunks:
            chunk.sequence.in_flight -= 1

    def _share(self) -> int:
        """The most sequences in a step. One that took them all would leave the other stages nothing to do."""
        if self._stages == 1:
            return len(self.running) + len(self._free_slots)
        starting, free = 0, len(self.pool.free)
        for sequence in islice(self.waiting, len(self._free_slots)):
            starting, free = starting + 1, free - self._pages_needed(sequence)
            if free < 0:  # this one still counts, as the prefix cache may make room for it
                break
        return -(-(len(self.running) + starting) // self._stages)

    def _admit(self) -> bool:
        """Starts the oldest waiting sequence if all of it fits, so that no prompt is begun only to be dropped."""
        if not (self.waiting and self._free_slots) or self.waiting[0].in_flight:  # it must not draw a token twice
            return False
        sequence = self.waiting[0]
        cached = self.pool.find(self._keys(sequence, 0, sequence.skippable))
        pages = self.pool.acquire(cached, self._pages_needed(sequence) - len(cached))
        if pages is None:
            return False
        sequence.pages, sequence.slot, sequence.computed = pages, self._free_slots.pop(), len(cached) * self._page_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, sequence: S) -> bool:
        missing = self._pages_needed(sequence) - len(sequence.pages)
        pages = self.pool.acquire((), missing) if missing else []
        sequence.pages += pages or []
        return pages is not None

    def _preempt_youngest(self) -> None:
        sequence = self.running[-1]
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _stop(self, sequence: S, slot: int) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        self._free_slots.append(slot)
        sequence.computed, sequence.pages, sequence.slot = 0, [], None

    def _pages_needed(self, sequence: S) -> int:
        return -(-len(sequence.tokens) // self._page_size)

    def _keys(self, sequence: S, start: int, end: int) -> list[bytes]:
        """The keys of the pages that the tokens from `start` to `end` complete."""
        if not self._prefix_caching:
            return []
        keys, size = sequence.page_keys, self._page_size
        for index in range(len(keys), end // size):
            previous = keys[-1] if keys else first_key(sequence.salt)
            marks = b"".join(mark for position, mark in sequence.marks.items() if position // size == index)
            keys.append(page_key(previous, sequence.tokens[index * size : (index + 1) * size], marks))
        return keys[start // size : end // size]

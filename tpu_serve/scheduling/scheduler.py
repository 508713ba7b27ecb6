"""Decides which tokens each step computes. It touches no device.

A sequence has no phase, only a count of computed tokens: a prompt's chunk, a decode and the recomputation after a
preemption are all the next tokens that are not yet computed.

A step serves every decode first. Half of the remaining tokens go to the oldest prefill, so that nothing can starve it,
and the rest go to the prefills that are nearest their end. Prompts of one length thus run one after another, which
gives them the lowest mean time to the first token, and a short prompt need not wait for a long one to end. When pages
run out, the call with the most running sequences loses its youngest.

With pipeline stages, several steps are in flight. Each stage runs them in order, so a later step may read or reuse an
earlier one's pages at once. Only a token that is yet to be sampled must be waited for. A single stage need not wait
even for that, as the token is on its devices: a chunk may run ahead, one position past the tokens that the host has.

A draft is computed past a chunk's end, in the sequence's own pages. It counts as computed, and its pages can be found,
only once it has been accepted.
"""

import math
from array import array
from collections import Counter
from itertools import islice
from operator import attrgetter
from typing import Generic, NamedTuple

from tpu_serve.scheduling.block_pool import PagePool, first_key, page_key
from tpu_serve.scheduling.sequence import S
from tpu_serve.scheduling.waiting import Turn, WaitingQueue

# A preempted sequence whose call still runs waits a step for this many tokens that it would have to recompute.
# Otherwise a trickle of short requests could displace it, and have it recomputed, again and again.
RECOMPUTED_PER_STEP = 16

_uncomputed = attrgetter("uncomputed")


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
        self.waiting = WaitingQueue[S](self._pages_needed, lambda sequence: len(self._cached(sequence)))
        self.running: list[S] = []
        self.preemptions = 0
        self._free_slots = list(range(max_sequences))
        self._page_size, self._max_tokens, self._prefix_caching = page_size, max_tokens, prefix_caching
        self._stages, self._steps = stages, 0
        self._too_large: set[S] = set()  # no preemption can make room for these, until some sequence stops

    @property
    def cache_usage(self) -> float:
        return 1 - len(self.pool.free) / len(self.pool.holders)

    def add(self, sequence: S) -> None:
        """Takes a sequence that is new, or that a discarded scheduler held."""
        sequence.computed, sequence.pages, sequence.slot, sequence.in_flight = 0, array("i"), None, 0
        sequence.preempted_at = None
        self.waiting.add(sequence)

    def remove(self, sequence: S) -> None:
        self.waiting.remove(sequence)
        self._too_large.discard(sequence)
        if sequence.slot is not None:
            self._stop(sequence, sequence.slot)

    def schedule(self, run_ahead: bool = False) -> list[Chunk[S]]:
        """The next step. Its tokens count as computed from here on, so the caller must run it, and complete it."""
        self._steps += 1
        preemptions, share = self.preemptions, self._share()
        decodes, prefills = self._grow_running(run_ahead)
        self._make_room(prefills)
        if self.preemptions > preemptions:
            decodes = [chunk for chunk in decodes if chunk.sequence.slot is not None]
            prefills = [sequence for sequence in prefills if sequence.slot is not None]
        del decodes[min(share, self._max_tokens) :]
        for sequence, start, end, _ in decodes:
            sequence.computed = end
            sequence.in_flight += 1
            if not end % self._page_size and end <= len(sequence.tokens):  # else it runs ahead
                self._publish(sequence, start, end)
        return decodes + self._prefills(prefills, self._max_tokens - len(decodes), share - len(decodes))

    def fit_drafts(self, chunks: list[Chunk[S]], drafts: list[list[int]]) -> list[list[int]]:
        """Cuts each chunk's draft to the tokens and pages that the step leaves, so that none displaces sure work."""
        budget, fitted = self._max_tokens - sum(end - start for _, start, end, _ in chunks), []
        for (sequence, _, end, _), draft in zip(chunks, drafts, strict=True):
            count = 0
            if draft and end == len(sequence.tokens):
                room = (len(sequence.pages) + len(self.pool.free)) * self._page_size
                count = min(len(draft), budget, room - end, sequence.most_tokens - 1 - end)
                self._grow(sequence, end + count)
            fitted.append(draft[:count])
            budget -= count
        return fitted

    def accept_draft(self, sequence: S) -> None:
        """The tokens that the sequence has gained, but for the last, were those of its draft."""
        if sequence.slot is not None:  # else it was preempted in flight
            start, sequence.computed = sequence.computed, len(sequence.tokens) - 1
            self._publish(sequence, start, sequence.computed)

    def complete(self, chunks: list[Chunk[S]]) -> None:
        for sequence, start, end, _ in chunks:
            sequence.in_flight -= 1
            # The token of a chunk that ran ahead is known only now.
            if not end % self._page_size and end == start + 1 and sequence.pages:
                self._publish(sequence, start, end)

    def _grow_running(self, run_ahead: bool) -> tuple[list[Chunk[S]], list[S]]:
        """Gives pages to the sequences that need one token. Returns their chunks, and those that need more."""
        decodes, prefills = [], []
        for sequence in self.running.copy():
            start, end = sequence.computed, len(sequence.tokens)
            end += run_ahead and start == end and end + 1 < sequence.most_tokens
            if start + 1 < end:
                prefills.append(sequence)
            elif start < end and not sequence.is_paused:
                decodes.append(Chunk(sequence, start, end, False))
                while end > len(sequence.pages) * self._page_size and sequence.slot is not None:
                    if not self._grow(sequence, end):
                        self._preempt(next(self.waiting.surplus(), self.running[-1]))
        return decodes, prefills

    def _make_room(self, prefills: list[S]) -> None:
        """Preempts sequences beyond their calls' shares, if that gives the next in line a slot and its pages."""
        for turn in self.waiting.turns():
            if turn.sequence in self._too_large or not any(self.waiting.surplus(turn.sequence)):
                continue
            cached = self._cached(turn.sequence)
            if not self._is_due(turn, len(cached), prefills):
                continue
            if (displaced := self._displaced_by(turn.sequence, cached)) is not None:
                for sequence in displaced:
                    self._preempt(sequence)
                return
            self._too_large.add(turn.sequence)

    def _displaced_by(self, sequence: S, cached: list[int]) -> list[S] | None:
        """The fewest sequences to preempt for this one to fit, or None if all that may be are too few."""
        missing = self.pool.shortfall(cached, self._pages_needed(sequence) - len(cached))
        surplus, displaced, released, reused = self.waiting.surplus(sequence), list[S](), Counter[int](), set(cached)
        while missing > 0 or not (self._free_slots or displaced):
            if (other := next(surplus, None)) is None:
                return None
            displaced.append(other)
            released.update(other.pages)
            missing -= sum(released[page] == self.pool.holders[page] and page not in reused for page in other.pages)
        return displaced

    def _prefills(self, unfinished: list[S], budget: int, most: int) -> list[Chunk[S]]:
        """Shares `budget` tokens among at most `most` sequences, and starts waiting ones when their turn comes."""
        chunks: dict[S, Chunk[S]] = {}

        def compute(sequence: S, count: int, admitted: bool = False) -> int:
            start, end = sequence.computed, sequence.computed + min(count, sequence.uncomputed)
            if sequence not in chunks:
                sequence.in_flight += 1
            chunks[sequence] = chunks.get(sequence, Chunk(sequence, start, end, admitted))._replace(end=end)
            sequence.computed = end
            self._publish(sequence, start, end)  # writes come before reads, so even this step's sequences may share
            if not sequence.uncomputed:
                unfinished.remove(sequence)
            return end - start

        if unfinished and budget and most:
            budget -= compute(unfinished[0], -(-budget // 2))
        while budget:
            has_room = len(chunks) < most
            if has_room and (admitted := self._admit(unfinished)):
                unfinished.append(admitted)
                budget -= compute(admitted, 1, admitted=True)
            elif served := [sequence for sequence in unfinished if has_room or sequence in chunks]:
                budget -= compute(min(served, key=_uncomputed), budget)
            else:
                break
        return list(chunks.values())

    def _publish(self, sequence: S, start: int, end: int) -> None:
        if (first := start // self._page_size) < end // self._page_size:
            for index, key in enumerate(self._keys(sequence, start, end), first):
                self.pool.publish(sequence.pages[index], key)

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

    def _admit(self, prefills: list[S]) -> S | None:
        """Starts the next in line that fits whole, so that no prompt is begun only to be dropped."""
        for turn in self.waiting.turns() if self._free_slots else ():
            sequence, cached = turn.sequence, self._cached(turn.sequence)
            fresh = self._pages_needed(sequence) - len(cached)
            if self._is_due(turn, len(cached), prefills) and (pages := self.pool.acquire(cached, fresh)):
                sequence.pages, sequence.slot = array("i", pages), self._free_slots.pop()
                sequence.computed = len(cached) * self._page_size
                if sequence.cached_tokens is None:
                    sequence.cached_tokens = sequence.computed
                self.waiting.start(sequence)
                self.running.append(sequence)
                return sequence
        return None

    def _is_due(self, turn: Turn[S], cached_pages: int, prefills: list[S]) -> bool:
        """Whether a sequence should start now, if there is room for it."""
        sequence, cached = turn.sequence, cached_pages * self._page_size
        uncached = len(sequence.tokens) - cached
        if sequence.in_flight or any(other.call is sequence.call for other in prefills):
            return False  # it must not draw a token twice, nor pass a sequence of its own call
        waited = math.inf if sequence.preempted_at is None else self._steps - sequence.preempted_at
        if waited < uncached // RECOMPUTED_PER_STEP and self.waiting.has_running(sequence):
            return False
        if not prefills:
            return True
        shortest = min(prefills, key=_uncomputed)
        if any(self._is_computing(other, sequence, cached) for other in (prefills[0], shortest)):  # these get tokens
            return False
        return turn.is_overdue or uncached < shortest.uncomputed

    def _is_computing(self, prefill: S, sequence: S, start: int) -> bool:
        """Whether a prefill has yet to compute the page of the sequence that begins at `start`."""
        end = start + self._page_size
        if not (self._prefix_caching and prefill.computed < end <= min(sequence.skippable, len(prefill.tokens))):
            return False
        return self._keys(sequence, start, end) == self._keys(prefill, start, end)

    def _cached(self, sequence: S) -> list[int]:
        return self.pool.find(self._keys(sequence, 0, sequence.skippable))

    def _grow(self, sequence: S, length: int) -> bool:
        pages = self.pool.acquire((), -(-length // self._page_size) - len(sequence.pages))
        sequence.pages.extend(pages or ())
        return pages is not None

    def _preempt(self, sequence: S) -> None:
        self._stop(sequence, sequence.slot or 0)
        self.waiting.put_back(sequence)
        self.preemptions, sequence.preempted_at = self.preemptions + 1, self._steps

    def _stop(self, sequence: S, slot: int) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        self._free_slots.append(slot)
        self._too_large.clear()
        sequence.computed, sequence.pages, sequence.slot = 0, array("i"), None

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

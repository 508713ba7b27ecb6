"""Decides which tokens each step computes. It touches no device.

A sequence has no phase, only a count of computed tokens: a prompt's chunk, a decode and the recomputation after a
preemption are all the next tokens that are not yet computed.

A step serves every decode first. Half of the remaining tokens go to the oldest prefill, so that nothing can starve it,
and the rest go to the prefills that are nearest their end. Prompts of one length thus run one after another, which
gives them the lowest mean time to the first token, and a short prompt never waits for a long one. When pages run out,
the youngest sequence is preempted.

With pipeline stages, several steps are in flight. Each stage runs them in order, so a later step may read or reuse an
earlier one's pages at once. Only a token that is yet to be sampled must be waited for. A single stage need not wait
even for that, as the token is on its devices: a chunk may run ahead, one position past the tokens that the host has.

A draft is computed past a chunk's end, in the sequence's own pages. It counts as computed, and its pages can be found,
only once it has been accepted.
"""

from array import array
from itertools import islice
from operator import attrgetter
from typing import Generic, NamedTuple

from tpu_serve.engine.page_pool import PagePool, first_key, page_key
from tpu_serve.engine.sequence import S
from tpu_serve.engine.waiting import WaitingQueue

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
        self.waiting = WaitingQueue[S](lambda sequence: self._pages_needed(sequence) - len(self._cached(sequence)))
        self.running: list[S] = []
        self.preemptions = 0
        self._free_slots = list(range(max_sequences))
        self._page_size, self._max_tokens, self._prefix_caching = page_size, max_tokens, prefix_caching
        self._stages = stages

    def add(self, sequence: S) -> None:
        """Takes a sequence that is new, or that a discarded scheduler held."""
        sequence.computed, sequence.pages, sequence.slot, sequence.in_flight = 0, array("i"), None, 0
        self.waiting.add(sequence)

    def remove(self, sequence: S) -> None:
        self.waiting.remove(sequence)
        if sequence.slot is not None:
            self._stop(sequence, sequence.slot)

    def schedule(self, run_ahead: bool = False) -> list[Chunk[S]]:
        """The next step. Its tokens count as computed from here on, so the caller must run it, and complete it."""
        self._make_room()
        preemptions, share = self.preemptions, self._share()
        decodes, prefills = self._decodes(min(share, self._max_tokens), run_ahead)
        may_admit = self.preemptions == preemptions  # else pages are short
        return decodes + self._prefills(prefills, self._max_tokens - len(decodes), share - len(decodes), may_admit)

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

    def _make_room(self) -> None:
        """Preempts sequences of a call that has more than its share, until the next in line has a slot and pages."""
        if turn := self.waiting.next_turn():
            while (displaced := self.waiting.displaced_by(turn.sequence)) and not self._fits(turn.sequence):
                self._preempt(displaced)

    def _decodes(self, most: int, run_ahead: bool) -> tuple[list[Chunk[S]], list[S]]:
        """Chunks for the running sequences that need one token, and the sequences that need more, oldest first."""
        chunks: list[Chunk[S]] = []
        prefills, next_up = [], 0
        while next_up < len(self.running) and len(chunks) < most:
            sequence = self.running[next_up]
            start, end = sequence.computed, len(sequence.tokens)
            is_ahead = run_ahead and start == end and end + 1 < sequence.most_tokens
            end += is_ahead
            if end > len(sequence.pages) * self._page_size and not self._grow(sequence, end):
                self._preempt(self.running[-1])
                continue
            next_up += 1
            if start + 1 < end:
                prefills.append(sequence)
            elif start < end:
                sequence.computed = end
                sequence.in_flight += 1
                chunks.append(Chunk(sequence, start, end, False))
                if not is_ahead:
                    self._publish(sequence, start, end)
        return chunks, prefills

    def _prefills(self, unfinished: list[S], budget: int, most: int, may_admit: bool) -> list[Chunk[S]]:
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
            if has_room and may_admit and (admitted := self._admit(unfinished)):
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
        """Starts the next in line if all of it fits, so that no prompt is begun only to be dropped."""
        if not (self._free_slots and (turn := self.waiting.next_turn())):
            return None
        sequence = turn.sequence
        if sequence.in_flight:  # it must not draw a token twice
            return None
        cached = self._cached(sequence)
        computed = len(cached) * self._page_size
        is_shortest = all(len(sequence.tokens) - computed < other.uncomputed for other in prefills)
        if not (is_shortest or turn.is_overdue) or any(self._follows(sequence, computed, other) for other in prefills):
            return None
        if (pages := self.pool.acquire(cached, self._pages_needed(sequence) - len(cached))) is None:
            return None
        sequence.pages, sequence.slot, sequence.computed = array("i", pages), self._free_slots.pop(), computed
        if sequence.cached_tokens is None:
            sequence.cached_tokens = computed
        self.waiting.start(sequence)
        self.running.append(sequence)
        return sequence

    def _follows(self, sequence: S, cached: int, other: S) -> bool:
        """Whether a sequence should wait for a prefill: one of its own call, or one that will cache its next page."""
        end = cached + self._page_size
        if other.call is sequence.call:
            return True
        if not (self._prefix_caching and other.computed < end <= min(sequence.skippable, len(other.tokens))):
            return False
        return self._keys(sequence, cached, end) == self._keys(other, cached, end)

    def _fits(self, sequence: S) -> bool:
        cached = self._cached(sequence) if self._free_slots else None
        return cached is not None and self.pool.can_acquire(cached, self._pages_needed(sequence) - len(cached))

    def _cached(self, sequence: S) -> list[int]:
        return self.pool.find(self._keys(sequence, 0, sequence.skippable))

    def _grow(self, sequence: S, length: int) -> bool:
        pages = self.pool.acquire((), -(-length // self._page_size) - len(sequence.pages))
        sequence.pages.extend(pages or ())
        return pages is not None

    def _preempt(self, sequence: S) -> None:
        self._stop(sequence, sequence.slot or 0)
        self.waiting.put_back(sequence)
        self.preemptions += 1

    def _stop(self, sequence: S, slot: int) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        self._free_slots.append(slot)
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

"""The waiting queue, which decides which sequence is admitted next so that calls share the slots fairly.

A call is everything that a caller asked for at once: all of its prompts, times `n`. The sequences of one call are
admitted in order. Among calls, the one with the fewest running sequences is first in line, and ties go to the oldest.

A call with nothing running may overtake the first in line if it has less to prefill. So that short prompts cannot
starve a long one, the prompts that overtake it may together be only as long as it is. A call that already has running
sequences may use any room that is left over, since a call with nothing running can reclaim it by preemption.
"""

import itertools
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, NamedTuple

from tpu_serve.scheduling.sequence import S

# How many calls are considered for admission, among those with running sequences and again among those without.
# This bounds the work of a step, however many calls wait.
MAX_CANDIDATES = 4


@dataclass(eq=False)
class _Call(Generic[S]):
    """The unfinished sequences of one call."""

    arrival: int
    waiting: deque[S] = field(default_factory=deque)
    running: list[S] = field(default_factory=list)
    cost: int = 0  # the blocks that its next sequence had to prefill, measured when the call last had nothing running
    overtaken: int = 0  # the total cost of the calls that have overtaken that sequence

    @property
    def priority(self) -> tuple[int, int]:
        """The call's place in line. Lower goes first."""
        return len(self.running), self.arrival

    @property
    def is_prefilling(self) -> bool:
        return bool(self.running) and self.running[-1].uncomputed > 1


class Candidate(NamedTuple, Generic[S]):
    """A waiting sequence that may be admitted next."""

    sequence: S
    is_overdue: bool  # whether it has been overtaken so much that a shorter prompt is being held back for it


_BY_PRIORITY, _BY_COST = attrgetter("priority"), attrgetter("cost", "arrival")


class WaitingQueue(Generic[S]):
    """Orders the waiting sequences. It also tracks each call's running ones, on which the order depends.

    `total_blocks` gives a sequence's length in blocks, and `cached_blocks` how many of those the prefix cache has.
    """

    def __init__(self, total_blocks: Callable[[S], int], cached_blocks: Callable[[S], int]) -> None:
        self._total_blocks, self._cached_blocks = total_blocks, cached_blocks
        self._arrivals, self._length = itertools.count(), 0
        self._calls: dict[object, _Call[S]] = {}
        self._by_priority: list[_Call[S]] = []  # the calls that have a waiting sequence
        self._by_cost: list[_Call[S]] = []  # those of them that have nothing running
        self._with_several_running: dict[_Call[S], None] = {}

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[S]:
        return itertools.chain.from_iterable(call.waiting for call in self._by_priority)

    def add(self, sequence: S) -> None:
        if sequence.call not in self._calls:
            self._calls[sequence.call] = _Call(next(self._arrivals))
        with self._updating_call(sequence) as call:
            call.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        """Forgets a sequence, whether it is waiting or running."""
        with self._updating_call(sequence) as call:
            (call.waiting if sequence.slot is None else call.running).remove(sequence)
        if not (call.waiting or call.running):
            del self._calls[sequence.call]

    def candidates(self) -> Iterator[Candidate[S]]:
        """Yields the sequences that may be admitted, in the order in which to try them."""
        if self._by_cost:
            first, shortest = self._by_priority[0], self._by_cost[:MAX_CANDIDATES]
            allowance = self._total_blocks(first.waiting[0]) - first.overtaken
            shorter = shortest[: shortest.index(first)] if first in shortest else shortest
            for call in shorter:
                if call.cost <= allowance:
                    yield Candidate(call.waiting[0], False)
            yield Candidate(first.waiting[0], bool(shorter) and shorter[0].cost > allowance)
            for call in shortest[len(shorter) + 1 :]:
                if call.cost <= allowance:
                    yield Candidate(call.waiting[0], False)
        running = (self._by_priority[index] for index in range(len(self._by_cost), len(self._by_priority)))
        ready = (Candidate(call.waiting[0], False) for call in running if not call.is_prefilling)
        yield from itertools.islice(ready, MAX_CANDIDATES)

    def has_running_sibling(self, sequence: S) -> bool:
        """Returns whether another sequence of this waiting sequence's call is running."""
        return bool(self._calls[sequence.call].running)

    def mark_admitted(self, sequence: S) -> None:
        """Records that a sequence from `candidates` is running."""
        first = self._by_priority[0]
        with self._updating_call(sequence) as call:
            first.overtaken += 0 if call.running else call.cost
            call.running.append(call.waiting.popleft())
            call.overtaken = 0

    def mark_preempted(self, sequence: S) -> None:
        """Puts the youngest running sequence of a call back at the front of that call's waiting sequences."""
        with self._updating_call(sequence) as call:
            call.running.remove(sequence)
            call.waiting.appendleft(sequence)

    def over_fair_share(self, newcomer: S | None = None) -> Iterator[S]:
        """Yields the running sequences that exceed their calls' fair shares, in the order in which to preempt them.

        A fair share is one more sequence than the call of `newcomer` has running, or one if there is no newcomer.
        """
        fair_share = 1 + (len(self._calls[newcomer.call].running) if newcomer else 0)
        kept = {call: len(call.running) for call in self._with_several_running}
        while kept and kept[largest := max(kept, key=lambda call: (kept[call], call.arrival))] > fair_share:
            kept[largest] -= 1
            yield largest.running[kept[largest]]

    @contextmanager
    def _updating_call(self, sequence: S) -> Iterator[_Call[S]]:
        """Takes the sequence's call out of the sorted lists, and puts it back where it belongs after the change."""
        call = self._calls[sequence.call]
        waiting = len(call.waiting)
        was_idle = waiting and not call.running
        if waiting:
            del self._by_priority[bisect_left(self._by_priority, call.priority, key=_BY_PRIORITY)]
        if was_idle:
            del self._by_cost[bisect_left(self._by_cost, _BY_COST(call), key=_BY_COST)]
        yield call
        self._length += len(call.waiting) - waiting  # in one assignment, because other threads read it
        if call.waiting:
            insort(self._by_priority, call, key=_BY_PRIORITY)
        if call.waiting and not call.running:
            if not was_idle:
                call.cost = self._total_blocks(call.waiting[0]) - self._cached_blocks(call.waiting[0])
            insort(self._by_cost, call, key=_BY_COST)
        if len(call.running) > 1:
            self._with_several_running[call] = None
        else:
            self._with_several_running.pop(call, None)

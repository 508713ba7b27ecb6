"""Decides which waiting sequence starts next, so that calls share the slots fairly.

A call is everything that a caller asked for at once: all of its prompts, times `n`. Its own sequences start in order.
Among calls, the one with the fewest running sequences is first in line, and ties go to the oldest.

A call with nothing running may overtake the first in line if it has less to prefill. So that short prompts cannot
starve a long one, those that overtake it may together be only as long as it is. A call that is already running may use
whatever those with nothing running cannot, because they can take it back.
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

CANDIDATES = 4  # the calls of each kind that are offered a turn, which bounds a step's work however many wait


@dataclass(eq=False)
class _Call(Generic[S]):
    arrival: int
    waiting: deque[S] = field(default_factory=deque)
    running: list[S] = field(default_factory=list)
    cost: int = 0  # the pages that its next sequence had to prefill, when the call last had nothing running
    overtaken: int = 0  # the sum of the costs of those that have overtaken that sequence

    @property
    def turn(self) -> tuple[int, int]:
        return len(self.running), self.arrival

    @property
    def is_prefilling(self) -> bool:
        return bool(self.running) and self.running[-1].uncomputed > 1


class Turn(NamedTuple, Generic[S]):
    sequence: S
    is_overdue: bool  # a shorter one waits, and may no longer overtake it


_BY_TURN, _BY_COST = attrgetter("turn"), attrgetter("cost", "arrival")


class WaitingQueue(Generic[S]):
    def __init__(self, pages_needed: Callable[[S], int], pages_cached: Callable[[S], int]) -> None:
        self._pages_needed, self._pages_cached = pages_needed, pages_cached
        self._arrivals, self._length = itertools.count(), 0
        self._calls: dict[object, _Call[S]] = {}
        self._by_turn: list[_Call[S]] = []  # the calls that have a waiting sequence
        self._by_cost: list[_Call[S]] = []  # those of them that have nothing running
        self._with_several: dict[_Call[S], None] = {}  # the calls that have more than one running sequence

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[S]:
        return itertools.chain.from_iterable(call.waiting for call in self._by_turn)

    def add(self, sequence: S) -> None:
        if sequence.call not in self._calls:
            self._calls[sequence.call] = _Call(next(self._arrivals))
        with self._changing(sequence) as call:
            call.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        """Forgets a sequence, whether it is waiting or running."""
        with self._changing(sequence) as call:
            (call.waiting if sequence.slot is None else call.running).remove(sequence)
        if not (call.waiting or call.running):
            del self._calls[sequence.call]

    def turns(self) -> Iterator[Turn[S]]:
        """The sequences that may start, in the order in which to try them."""
        if self._by_cost:
            first, shortest = self._by_turn[0], self._by_cost[:CANDIDATES]
            allowance = self._pages_needed(first.waiting[0]) - first.overtaken
            ahead = list(itertools.takewhile(lambda call: call is not first, shortest))
            yield from (Turn(call.waiting[0], False) for call in ahead if call.cost <= allowance)
            yield Turn(first.waiting[0], is_overdue=bool(ahead) and ahead[0].cost > allowance)
            yield from (Turn(call.waiting[0], False) for call in shortest[len(ahead) + 1 :] if call.cost <= allowance)
        running = (self._by_turn[index] for index in range(len(self._by_cost), len(self._by_turn)))
        ready = (Turn(call.waiting[0], False) for call in running if not call.is_prefilling)
        yield from itertools.islice(ready, CANDIDATES)

    def has_running(self, sequence: S) -> bool:
        """Whether some sequence of this one's call is running."""
        return bool(self._calls[sequence.call].running)

    def start(self, sequence: S) -> None:
        """Records that the sequence whose turn it was is now running."""
        first = self._by_turn[0]
        with self._changing(sequence) as call:
            first.overtaken += 0 if call.running else call.cost
            call.running.append(call.waiting.popleft())
            call.overtaken = 0

    def put_back(self, sequence: S) -> None:
        """Records that the youngest running sequence of a call has been preempted."""
        with self._changing(sequence) as call:
            call.running.remove(sequence)
            call.waiting.appendleft(sequence)

    def surplus(self, beside: S | None = None) -> Iterator[S]:
        """The running sequences beyond their calls' shares, in the order in which to preempt them.

        Each call may keep one more than the call of `beside` has, or else one.
        """
        share = 1 + (len(self._calls[beside.call].running) if beside else 0)
        kept = {call: len(call.running) for call in self._with_several}
        while kept and kept[largest := max(kept, key=lambda call: (kept[call], call.arrival))] > share:
            kept[largest] -= 1
            yield largest.running[kept[largest]]

    @contextmanager
    def _changing(self, sequence: S) -> Iterator[_Call[S]]:
        """Takes the sequence's call out of the sorted lists, and puts it back where it belongs after the change."""
        call = self._calls[sequence.call]
        waiting = len(call.waiting)
        was_idle = waiting and not call.running
        if waiting:
            del self._by_turn[bisect_left(self._by_turn, call.turn, key=_BY_TURN)]
        if was_idle:
            del self._by_cost[bisect_left(self._by_cost, _BY_COST(call), key=_BY_COST)]
        yield call
        self._length += len(call.waiting) - waiting  # in one step, because other threads read it
        if call.waiting:
            insort(self._by_turn, call, key=_BY_TURN)
        if call.waiting and not call.running:
            if not was_idle:
                call.cost = self._pages_needed(call.waiting[0]) - self._pages_cached(call.waiting[0])
            insort(self._by_cost, call, key=_BY_COST)
        if len(call.running) > 1:
            self._with_several[call] = None
        else:
            self._with_several.pop(call, None)

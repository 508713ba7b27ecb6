"""A call from its arrival to its last byte. It lives on the event loop.

The engine never waits for a reader. News is added up here until it is taken, so a slow reader gets fewer and larger
pieces, and costs no more memory than an unstreamed answer.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor
from functools import partial
from typing import Any, TypeVar

from tpu_serve.serving.answer import Answer
from tpu_serve.serving.call import Choice, Usage
from tpu_serve.serving.errors import CallError
from tpu_serve.serving.workers import LANE_BYTES, Workers

T = TypeVar("T")

REPLY_BYTES_ON_THE_LOOP = 2**13  # a larger part of a reply is written by a worker


class Job:
    def __init__(self, workers: Workers, key: int | None) -> None:
        self.key = key  # which of the API keys it came with
        self.arrived_at = self.queued_at = time.monotonic()
        self.with_client_since: float | None = self.arrived_at  # None while it waits for the server instead
        self.places = self.request_bytes = 0  # what it holds of the server's queue
        self.upload = bytearray()  # an HTTP body, while it arrives
        self.answers: list[Answer] = []
        self.repeats_prompt = False  # in the reply, for each choice
        self.usage = Usage()
        self.error: CallError | None = None
        self._workers, self._news, self._changed = workers, dict[int, Choice](), asyncio.Event()
        self._finished = 0
        self._turn: tuple[asyncio.Semaphore, asyncio.Task[Any]] | None = None

    async def compute(self, function: Callable[..., T], *arguments: object, lane: Executor | None = None) -> T:
        """Runs a function off the event loop. If the job ends first, work that has not begun is dropped."""
        self.check()
        held = [partial(function, *arguments)]  # a cancelled item stays in the lane's queue, but then holds nothing
        lane = lane or self._workers.requests.for_size(self.request_bytes)
        work = asyncio.get_running_loop().run_in_executor(lane, lambda: held.pop()())
        try:
            await self._until_done(work)
            return work.result()
        finally:
            held.clear()
            work.cancel()
            del work  # with its exception it would form a cycle, and keep the request until a full collection

    async def begin_preparing(self) -> None:
        """Waits for a turn, if the request is large. `end_preparing` gives it back."""
        if turns := self._workers.turns_for(self.request_bytes):
            self._turn = turns, asyncio.create_task(turns.acquire())
            await self._until_done(self._turn[1])

    def end_preparing(self) -> None:
        if self._turn:
            (turns, acquiring), self._turn = self._turn, None
            if not acquiring.cancel():
                turns.release()

    def check(self) -> None:
        """Raises the job's error. It is a copy, since a kept traceback would keep the request too."""
        if self.error:
            raise CallError(self.error.status, str(self.error))

    async def result(self, write: Callable[[list[Choice]], T]) -> list[T]:
        """Waits for the whole answer, and returns what `write` makes of each batch of its choices."""
        await self._until(lambda: self._finished == len(self.answers))
        return [part async for part in self.stream(write)]

    async def stream(self, write: Callable[[list[Choice]], T]) -> AsyncIterator[T]:
        """Each piece of the answer, as `write` puts it. Large answers are written in batches, which take turns."""
        while self.error or self._news or self._finished < len(self.answers):
            await self._until(lambda: bool(self._news))
            for choices, size in _batches(self._take_news(), self.repeats_prompt):
                self.usage.completion_tokens += sum(len(choice.token_ids) for choice in choices)
                if size <= REPLY_BYTES_ON_THE_LOOP:
                    yield write(choices)
                else:
                    yield await self.compute(write, choices, lane=self._workers.replies.for_size(size))

    def note_progress(self) -> None:
        """The client has taken a part of the reply."""
        self.with_client_since = time.monotonic()

    def put(self, choice: Choice) -> None:
        self._finished += choice.finish_reason is not None
        if (earlier := self._news.setdefault(choice.index, choice)) is not choice:
            earlier.extend(choice)
        self._changed.set()

    def fail(self, error: CallError) -> None:
        self.error, self.answers, self._news = self.error or error, [], {}
        self.upload.clear()
        self._changed.set()

    async def _until(self, condition: Callable[[], bool]) -> None:
        self.with_client_since = None
        try:
            while not (self.error or condition()):
                self._changed.clear()
                await self._changed.wait()
        finally:
            self.with_client_since = time.monotonic()
        self.check()

    async def _until_done(self, work: asyncio.Future[Any]) -> None:
        work.add_done_callback(lambda _: self._changed.set())
        await self._until(work.done)

    def _take_news(self) -> list[Choice]:
        news, self._news = self._news, {}
        return [news[index] for index in sorted(news)]


def _batches(choices: list[Choice], repeats_prompt: bool) -> Iterator[tuple[list[Choice], int]]:
    """Consecutive choices that fit the smallest lane together, with their size."""
    first, size = 0, 0
    for index, choice in enumerate(choices):
        if (own := choice.reply_bytes(repeats_prompt)) + size > LANE_BYTES[0] and size:
            yield choices[first:index], size
            first, size = index, 0
        size += own
    yield choices[first:], size

"""A call from its arrival to its last byte. It lives on the event loop.

The engine never waits for a reader. News is added up here until it is taken, so a slow reader gets fewer and larger
pieces, and costs no more memory than an unstreamed answer.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import TypeVar

from tpu_serve.serving.answer import Answer
from tpu_serve.serving.call import Choice, Usage
from tpu_serve.serving.errors import CallError

T = TypeVar("T")

LOGPROBS_ON_THE_LOOP = 64  # a reply with more positions than this is written by a worker


class Job:
    def __init__(self, workers: Executor) -> None:
        self.arrived_at = self.queued_at = time.monotonic()
        self.with_client_since: float | None = self.arrived_at  # None while it waits for the server instead
        self.places = 1  # in the queue
        self.answers: list[Answer] = []
        self.usage = Usage()
        self.error: CallError | None = None
        self._workers, self._news, self._changed = workers, dict[int, Choice](), asyncio.Event()
        self._finished = 0

    async def compute(self, function: Callable[..., T], *arguments: object) -> T:
        """Off the event loop."""
        with self._waiting():
            return await asyncio.get_running_loop().run_in_executor(self._workers, function, *arguments)

    async def result(self, write: Callable[[list[Choice]], T]) -> T:
        """The whole answer, as `write` puts it."""
        await self._until(lambda: self._finished == len(self.answers))
        return await self._write(write)

    async def stream(self, write: Callable[[list[Choice]], T]) -> AsyncIterator[T]:
        """Each piece of the answer, as `write` puts it."""
        while self.error or self._news or self._finished < len(self.answers):
            await self._until(lambda: bool(self._news))
            yield await self._write(write)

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
        self._changed.set()

    async def _until(self, condition: Callable[[], bool]) -> None:
        with self._waiting():
            while not (self.error or condition()):
                self._changed.clear()
                await self._changed.wait()

    async def _write(self, write: Callable[[list[Choice]], T]) -> T:
        choices, self._news = [self._news[index] for index in sorted(self._news)], {}
        self.usage.completion_tokens += sum(len(choice.token_ids) for choice in choices)
        positions = sum(len(c.logprobs) + c.first * len(c.request.prompt_logprobs or ()) for c in choices)
        return write(choices) if positions <= LOGPROBS_ON_THE_LOOP else await self.compute(write, choices)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self.with_client_since = None
        try:
            yield
        finally:
            self.with_client_since = time.monotonic()
        if self.error:
            raise self.error

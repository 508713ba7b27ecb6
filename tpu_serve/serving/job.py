"""Tracks one call from its first byte to its last, and runs its slow work on worker threads.

The engine never waits for a client. Output accumulates in the job until the client takes it, so a slow client gets
fewer and larger pieces, and costs no more memory than a reply that is not streamed.
"""

import asyncio
import time
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from tpu_serve.engine.request import Generation
from tpu_serve.serving.call import CallError, Choice, Usage

T = TypeVar("T")

SMALL_WORK_BYTES, MEDIUM_WORK_BYTES = 2**16, 2**20  # the upper bounds of the size classes; anything above is large
MAX_INLINE_REPLY_BYTES = 2**13  # A larger part of a reply is serialized by a worker, not on the event loop.


def size_class(num_bytes: int) -> int:
    """Returns 0 for small work, 1 for medium and 2 for large."""
    return bisect_left((SMALL_WORK_BYTES, MEDIUM_WORK_BYTES), num_bytes)


class ThreadPools:
    """The thread pools that all jobs share. Each list is indexed by `size_class`.

    Small work has its own pools, so it never queues behind large work. Larger work gets fewer threads, which bounds
    its memory.
    """

    def __init__(self) -> None:
        self.requests = [ThreadPoolExecutor(threads, "request") for threads in (4, 2, 2)]
        # A grammar can be slow to compile, and an image to fetch or decode, however small the request is.
        self.grammars_and_images = [ThreadPoolExecutor(threads, "prepare") for threads in (8, 4, 2)]
        # Serializing a reply holds the GIL, so more threads would only take it from the engine more often.
        self.replies = [ThreadPoolExecutor(threads, "reply") for threads in (1, 1, 1)]
        # A parsed request can take forty times its size, so only a few large ones are prepared at a time.
        self.preparation_permits = [None, asyncio.Semaphore(32), asyncio.Semaphore(4)]


class Job:
    """The server's state for one open call. Its methods are called on the event loop."""

    def __init__(self, pools: ThreadPools, key_index: int | None) -> None:
        self.key_index = key_index  # which of the API keys the client used
        self.arrived_at = self.queued_at = time.monotonic()
        self.waiting_on_client_since: float | None = self.arrived_at  # None while it waits on the server instead
        self.queue_entries = self.request_bytes = 0  # what `Admission` has charged to it
        self.upload = bytearray()  # the part of an HTTP body that has arrived so far
        self.generations: list[Generation] = []  # one for each prompt, once the call is prepared
        self.num_unfinished = 0  # completions
        self.repeats_prompt = False  # whether the reply includes the prompt with each choice
        self.usage = Usage()
        self.error: CallError | None = None
        self._pools, self._pending, self._changed = pools, dict[int, Choice](), asyncio.Event()
        self._permit: tuple[asyncio.Semaphore, asyncio.Task[Any]] | None = None

    async def begin_preparing(self) -> None:
        """Waits for a permit to prepare the request, if it is large. `end_preparing` returns the permit."""
        if permits := self._pools.preparation_permits[size_class(self.request_bytes)]:
            self._permit = permits, asyncio.create_task(permits.acquire())
            await self._wait_for_future(self._permit[1])

    def end_preparing(self) -> None:
        if self._permit:
            (permits, acquiring), self._permit = self._permit, None
            if not acquiring.cancel():
                permits.release()

    async def run(self, function: Callable[..., T], *arguments: object, has_grammar_or_images: bool = False) -> T:
        """Runs a function on a worker thread. If the job ends first, work that has not begun is dropped."""
        pools = self._pools.grammars_and_images if has_grammar_or_images else self._pools.requests
        return await self._run_in(pools[size_class(self.request_bytes)], function, *arguments)

    def put(self, choice: Choice) -> None:
        """Adds a delta to the output that the client has not yet taken."""
        self.num_unfinished -= choice.finish_reason is not None
        if (earlier := self._pending.setdefault(choice.index, choice)) is not choice:
            earlier.extend(choice)
        self._changed.set()

    async def stream(self, serialize: Callable[[list[Choice]], T]) -> AsyncIterator[T]:
        """Yields the output as it arrives, serialized in batches so that a large reply takes turns with others."""
        while self.error or self._pending or self.num_unfinished:
            await self._wait_until(lambda: bool(self._pending))
            for choices, size in _batches(self._take_pending(), self.repeats_prompt):
                self.usage.completion_tokens += sum(len(choice.token_ids) for choice in choices)
                if size <= MAX_INLINE_REPLY_BYTES:
                    yield serialize(choices)
                else:
                    yield await self._run_in(self._pools.replies[size_class(size)], serialize, choices)

    async def result(self, serialize: Callable[[list[Choice]], T]) -> list[T]:
        """Waits until every completion has finished, and returns the serialized batches of choices."""
        await self._wait_until(lambda: not self.num_unfinished)
        return [part async for part in self.stream(serialize)]

    def reset_client_timeout(self) -> None:
        """Records that the client has just read a part of the reply."""
        self.waiting_on_client_since = time.monotonic()

    def fail(self, error: CallError) -> None:
        """Drops the job's data and makes whatever waits on it raise. Only the first error is kept."""
        self.error, self.generations, self._pending = self.error or error, [], {}
        self.upload.clear()
        self._changed.set()

    def raise_if_failed(self) -> None:
        """Raises a copy of the job's error. A traceback on the stored error would keep the request in memory."""
        if self.error:
            raise CallError(self.error.status, str(self.error))

    async def _run_in(self, pool: Executor, function: Callable[..., T], *arguments: object) -> T:
        self.raise_if_failed()
        # A cancelled item stays in the pool's queue. Emptying this list frees its arguments all the same.
        task = [partial(function, *arguments)]
        future = asyncio.get_running_loop().run_in_executor(pool, lambda: task.pop()())
        try:
            await self._wait_for_future(future)
            return future.result()
        finally:
            task.clear()
            future.cancel()
            del future  # It would form a cycle with its exception, and keep the request until a full collection.

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Waits until the condition holds, or raises if the job fails. The client's timeout is paused meanwhile."""
        self.waiting_on_client_since = None
        try:
            while not (self.error or condition()):
                self._changed.clear()
                await self._changed.wait()
        finally:
            self.waiting_on_client_since = time.monotonic()
        self.raise_if_failed()

    async def _wait_for_future(self, future: asyncio.Future[Any]) -> None:
        future.add_done_callback(lambda _: self._changed.set())
        await self._wait_until(future.done)

    def _take_pending(self) -> list[Choice]:
        pending, self._pending = self._pending, {}
        return [pending[index] for index in sorted(pending)]


def _batches(choices: list[Choice], repeats_prompt: bool) -> Iterator[tuple[list[Choice], int]]:
    """Yields runs of choices that together count as small work, each with its estimated size in bytes."""
    first, batch_size = 0, 0
    for index, choice in enumerate(choices):
        if (size := choice.estimated_bytes(repeats_prompt)) + batch_size > SMALL_WORK_BYTES and batch_size:
            yield choices[first:index], batch_size
            first, batch_size = index, 0
        batch_size += size
    yield choices[first:], batch_size

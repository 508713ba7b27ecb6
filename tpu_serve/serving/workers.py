"""Threads for the work that is too slow for the event loop, in lanes, so that small work never queues behind large."""

import asyncio
from bisect import bisect_left
from concurrent.futures import Executor, ThreadPoolExecutor

LANE_BYTES = (2**16, 2**20)  # the largest work of each lane but the last


class Lanes:
    def __init__(self, name: str, threads: tuple[int, int, int]) -> None:
        self._pools = [ThreadPoolExecutor(count, name) for count in threads]

    def for_size(self, size: int) -> Executor:
        return self._pools[bisect_left(LANE_BYTES, size)]


class Workers:
    """Larger work gets fewer threads, which bounds its memory."""

    def __init__(self) -> None:
        self.requests = Lanes("request", (4, 2, 2))
        # A grammar can be slow to compile, and an image to fetch or decode, however few bytes ask for it.
        self.grammars_and_images = Lanes("prepare", (8, 4, 2))
        # Writing a reply holds the GIL, so more threads would only take it from the engine more often.
        self.replies = Lanes("reply", (1, 1, 1))
        self._turns = [None, asyncio.Semaphore(32), asyncio.Semaphore(4)]

    def turns_for(self, size: int) -> asyncio.Semaphore | None:
        """Parsed, a request can take forty times its bytes, so only a few large ones are prepared at a time."""
        return self._turns[bisect_left(LANE_BYTES, size)]

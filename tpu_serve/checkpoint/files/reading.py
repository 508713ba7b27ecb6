"""Reads files in few and large pieces, as a mounted bucket needs: there, each read may be a request of its own.

A task says which bytes it will read. Tasks whose bytes lie side by side become one batch, which is fetched at once, so
that each task's own reads are views of what is in memory already. A batch is usually one job for the threads. In a
transposed layout every task of a matrix needs all of its bytes, so a large matrix has a job for each task instead.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from tpu_serve.errors import CheckpointError

JOB_BYTES = 2**24  # each thread holds this much, or else shares one larger extent
GAP_BYTES = 2**18  # reading this much that nobody needs costs less than another read

Bytes = UInt8[np.ndarray, " bytes"]


class Extent(NamedTuple):
    file: Path
    start: int
    stop: int


class Task(NamedTuple):
    run: Callable[[], None]
    extents: tuple[Extent, ...] = ()  # what it reads, the bulk first. Whatever is left out is read on demand


_fetched: ContextVar[tuple[tuple[Extent, Bytes], ...]] = ContextVar("fetched", default=())


def read(extent: Extent) -> Bytes:
    for held, data in _fetched.get():
        if held.start <= extent.start and extent.stop <= held.stop and held.file == extent.file:
            return data[extent.start - held.start : extent.stop - held.start]
    data = _buffer(extent)
    _fetch(extent.file, extent.start, data)
    return data


def jobs(tasks: Iterable[Task]) -> Iterator[Callable[[], None]]:
    """Together they run every task. Memory is bounded if they start in this order, which is that of the files."""
    tasks = list(tasks)
    yield from (task.run for task in tasks if not task.extents)
    batch: list[Task] = []
    covered = None
    for task in sorted((task for task in tasks if task.extents), key=lambda task: task.extents[0]):
        bulk = task.extents[0]
        joined = covered and _joined(covered, bulk)
        if batch and not (joined and (joined == covered or joined.stop - joined.start <= JOB_BYTES)):
            yield from _Batch(batch).jobs()
            batch, joined = [], None
        batch.append(task)
        covered = joined or bulk
    if batch:
        yield from _Batch(batch).jobs()


class _Batch:
    """Holds its tasks' bytes from the start of its first job to the end of its last."""

    def __init__(self, tasks: list[Task]) -> None:
        self._extents: list[Extent] = []
        for extent in sorted({extent for task in tasks for extent in task.extents}):
            if self._extents and (joined := _joined(self._extents[-1], extent)):
                self._extents[-1] = joined
            else:
                self._extents.append(extent)
        bulk = tasks[0].extents[0]
        self._jobs = [[task] for task in tasks] if bulk.stop - bulk.start > JOB_BYTES else [tasks]
        self._unfinished, self._lock = len(self._jobs), threading.Lock()
        self._held: tuple[tuple[Extent, Bytes], ...] = ()
        self._unread: dict[threading.Lock, Callable[[], None]] = {}  # each piece's read, by the lock that guards it

    def jobs(self) -> Iterator[Callable[[], None]]:
        return (partial(self._run, tasks) for tasks in self._jobs)

    def _run(self, tasks: list[Task]) -> None:
        token = _fetched.set(self._fetch_together())
        try:
            for task in tasks:
                task.run()
        finally:
            _fetched.reset(token)
            with self._lock:
                self._unfinished -= 1
                if not self._unfinished:
                    self._held = ()

    def _fetch_together(self) -> tuple[tuple[Extent, Bytes], ...]:
        """A thread first reads the pieces that no other has taken, and then waits for the rest."""
        with self._lock:
            if not self._held:
                self._held = tuple((extent, _buffer(extent)) for extent in self._extents)
                self._unread = {
                    threading.Lock(): partial(_fetch, extent.file, extent.start + at, data[at : at + JOB_BYTES])
                    for extent, data in self._held
                    for at in range(0, len(data), JOB_BYTES)
                }
        for blocking in (False, True):
            for lock in self._unread.copy():
                if lock.acquire(blocking):
                    try:
                        if fetch := self._unread.get(lock):
                            fetch()
                            del self._unread[lock]
                    finally:
                        lock.release()
        return self._held


def _joined(first: Extent, second: Extent) -> Extent | None:
    """The extent that covers both, if they are near enough. The second must not start before the first."""
    if first.file != second.file or second.start > first.stop + GAP_BYTES:
        return None
    return Extent(first.file, first.start, max(first.stop, second.stop))


def _buffer(extent: Extent) -> Bytes:
    return np.empty(extent.stop - extent.start, np.uint8)


def _fetch(file: Path, start: int, into: Bytes) -> None:
    try:
        with file.open("rb") as stream:
            stream.seek(start)
            if stream.readinto(into.data) < len(into):
                raise CheckpointError(f"{file} has been cut short since its header was read")
    except OSError as error:
        raise CheckpointError(f"cannot read {file}: {error.strerror or error}") from None

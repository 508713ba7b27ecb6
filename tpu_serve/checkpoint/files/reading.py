"""Merges many small file reads into a few large ones, because on a mounted bucket each read may be a network request.

Each task declares the byte ranges that it will read. Tasks with neighbouring ranges form a batch, whose bytes are
prefetched together, so that the tasks' calls to `read` return views of memory. A batch usually runs as one job on a
thread pool. The exception is a large transposed matrix, where every task needs all of the matrix's bytes: its tasks
run as separate jobs that share one prefetched copy.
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

JOB_BYTES = 2**24  # a job prefetches at most this much, unless it shares one larger extent with other jobs
GAP_BYTES = 2**18  # reading through a gap of this size costs less than a second read

Bytes = UInt8[np.ndarray, " bytes"]


class Extent(NamedTuple):
    """A range of bytes in a file."""

    file: Path
    start: int
    stop: int


class Task(NamedTuple):
    """A function that reads from files, and the extents to prefetch for it."""

    run: Callable[[], None]
    extents: tuple[Extent, ...] = ()  # the main one comes first. Bytes that are not listed are read on demand


_prefetched: ContextVar[tuple[tuple[Extent, Bytes], ...]] = ContextVar("prefetched", default=())


def read(extent: Extent) -> Bytes:
    """Returns an extent's bytes, from the running job's prefetched data if possible and otherwise from the file."""
    for loaded, data in _prefetched.get():
        if loaded.start <= extent.start and extent.stop <= loaded.stop and loaded.file == extent.file:
            return data[extent.start - loaded.start : extent.stop - loaded.start]
    data = _buffer(extent)
    _read_into(extent.file, extent.start, data)
    return data


def jobs(tasks: Iterable[Task]) -> Iterator[Callable[[], None]]:
    """Groups tasks into jobs for a thread pool, in file order. Memory stays bounded if they start in that order."""
    tasks = list(tasks)
    yield from (task.run for task in tasks if not task.extents)
    batch: list[Task] = []
    covered = None
    for task in sorted((task for task in tasks if task.extents), key=lambda task: task.extents[0]):
        main = task.extents[0]
        joined = covered and _joined(covered, main)
        if batch and not (joined and (joined == covered or joined.stop - joined.start <= JOB_BYTES)):
            yield from _Batch(batch).jobs()
            batch, joined = [], None
        batch.append(task)
        covered = joined or main
    if batch:
        yield from _Batch(batch).jobs()


class _Batch:
    """Tasks whose bytes are prefetched together, when the first job starts, and freed when the last job ends."""

    def __init__(self, tasks: list[Task]) -> None:
        self._extents: list[Extent] = []
        for extent in sorted({extent for task in tasks for extent in task.extents}):
            if self._extents and (joined := _joined(self._extents[-1], extent)):
                self._extents[-1] = joined
            else:
                self._extents.append(extent)
        main = tasks[0].extents[0]
        self._jobs = [[task] for task in tasks] if main.stop - main.start > JOB_BYTES else [tasks]
        self._unfinished, self._lock = len(self._jobs), threading.Lock()
        self._data: tuple[tuple[Extent, Bytes], ...] = ()
        self._unread: dict[threading.Lock, Callable[[], None]] = {}  # the read of each chunk, keyed by its lock

    def jobs(self) -> Iterator[Callable[[], None]]:
        return (partial(self._run, tasks) for tasks in self._jobs)

    def _run(self, tasks: list[Task]) -> None:
        token = _prefetched.set(self._prefetch())
        try:
            for task in tasks:
                task.run()
        finally:
            _prefetched.reset(token)
            with self._lock:
                self._unfinished -= 1
                if not self._unfinished:
                    self._data = ()

    def _prefetch(self) -> tuple[tuple[Extent, Bytes], ...]:
        """Reads the batch's bytes. Each thread reads the chunks that no other has taken, then waits for the rest."""
        with self._lock:
            if not self._data:
                self._data = tuple((extent, _buffer(extent)) for extent in self._extents)
                self._unread = {
                    threading.Lock(): partial(_read_into, extent.file, extent.start + at, data[at : at + JOB_BYTES])
                    for extent, data in self._data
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
        return self._data


def _joined(first: Extent, second: Extent) -> Extent | None:
    """Returns one extent that covers both, or None if they are too far apart. `second` must not start earlier."""
    if first.file != second.file or second.start > first.stop + GAP_BYTES:
        return None
    return Extent(first.file, first.start, max(first.stop, second.stop))


def _buffer(extent: Extent) -> Bytes:
    return np.empty(extent.stop - extent.start, np.uint8)


def _read_into(file: Path, start: int, into: Bytes) -> None:
    try:
        with file.open("rb") as stream:
            stream.seek(start)
            if stream.readinto(into.data) < len(into):
                raise CheckpointError(f"{file} has been cut short since its header was read")
    except OSError as error:
        raise CheckpointError(f"cannot read {file}: {error.strerror or error}") from None

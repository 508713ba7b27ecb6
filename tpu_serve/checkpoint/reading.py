"""Reads files in few and large pieces, as a mounted bucket needs: there, each read may be a request of its own.

A task says which bytes it will read. Tasks whose bytes lie side by side become one job, which fetches them at once and
then runs the tasks, so that each of their own reads is a view of what is in memory already.
"""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from tpu_serve.errors import CheckpointError

JOB_BYTES = 2**24  # each thread holds this much, or else one task's bytes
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
    return _fetch(extent)


def jobs(tasks: Iterable[Task]) -> Iterator[Callable[[], None]]:
    """They come in the order of the files, and together run every task."""
    tasks = list(tasks)
    yield from (task.run for task in tasks if not task.extents)
    batch: list[Task] = []
    covered = None
    for task in sorted((task for task in tasks if task.extents), key=lambda task: task.extents[0]):
        bulk = task.extents[0]
        joined = covered and _joined(covered, bulk)
        if batch and not (joined and (joined == covered or joined.stop - joined.start <= JOB_BYTES)):
            yield partial(_run, batch)
            batch, joined = [], None
        batch.append(task)
        covered = joined or bulk
    if batch:
        yield partial(_run, batch)


def _run(tasks: list[Task]) -> None:
    extents: list[Extent] = []
    for extent in sorted({extent for task in tasks for extent in task.extents}):
        if extents and (joined := _joined(extents[-1], extent)):
            extents[-1] = joined
        else:
            extents.append(extent)
    token = _fetched.set(tuple((extent, _fetch(extent)) for extent in extents))
    try:
        for task in tasks:
            task.run()
    finally:
        _fetched.reset(token)


def _joined(first: Extent, second: Extent) -> Extent | None:
    """The extent that covers both, if they are near enough. The second must not start before the first."""
    if first.file != second.file or second.start > first.stop + GAP_BYTES:
        return None
    return Extent(first.file, first.start, max(first.stop, second.stop))


def _fetch(extent: Extent) -> Bytes:
    data = np.empty(extent.stop - extent.start, np.uint8)
    try:
        with extent.file.open("rb") as stream:
            stream.seek(extent.start)
            if stream.readinto(data.data) < len(data):
                raise CheckpointError(f"{extent.file} has been cut short since its header was read")
    except OSError as error:
        raise CheckpointError(f"cannot read {extent.file}: {error.strerror or error}") from None
    return data

"""Limits what all open calls may hold together. limits.py has the limits on a single call."""

from collections.abc import Callable
from http import HTTPStatus

from tpu_serve.serving.call import CallError
from tpu_serve.serving.job import Job

MAX_FULL_SIZE_REQUESTS = 64  # The open calls' requests may add up to this many times --max-request-bytes.
SMALL_REQUEST_BYTES = 2**16  # A request up to this size is never refused because of the bytes that others hold.
RESERVED_FRACTION = 1 / 16  # This fraction of the queue is kept for calls that need only one.


class Admission:
    """Accounts for the bytes of the open requests and for the queue's entries, of which each sequence takes one."""

    def __init__(self, entries: int, max_request_bytes: int, evict: Callable[[Job, CallError], None]) -> None:
        self.capacity, self._evict = entries, evict
        self._free_entries, self._free_bytes = entries, MAX_FULL_SIZE_REQUESTS * max_request_bytes
        self._uploading: dict[Job, None] = {}  # the large requests that are still arriving, oldest first

    def require_room(self) -> None:
        if not self._free_entries:
            raise _queue_full()

    def add_bytes(self, job: Job, count: int) -> None:
        """Charges received bytes to a job, or raises if the job has failed or is evicted.

        When the bytes run out, the oldest unfinished uploads are evicted, so that stalled clients cannot hold them.
        """
        job.raise_if_failed()
        job.request_bytes += count
        self._free_bytes -= count
        if job.request_bytes > SMALL_REQUEST_BYTES:
            self._uploading[job] = None
            while self._free_bytes < 0 and job in self._uploading:
                self._evict(next(iter(self._uploading)), _queue_full())
        job.raise_if_failed()

    def set_queue_entries(self, job: Job, entries: int) -> None:
        """Changes how many queue entries a job holds, or raises if too few are free. It holds none while it uploads."""
        available = self._free_entries + job.queue_entries
        reserved = int(self.capacity * RESERVED_FRACTION) if entries > 1 and available < self.capacity else 0
        if entries > max(available - reserved, job.queue_entries):
            raise _queue_full()
        self._uploading.pop(job, None)
        self._free_entries, job.queue_entries = available - entries, entries

    def release(self, job: Job) -> None:
        self._uploading.pop(job, None)
        self._free_entries += job.queue_entries
        self._free_bytes += job.request_bytes


def _queue_full() -> CallError:
    return CallError(HTTPStatus.TOO_MANY_REQUESTS, "the server's queue is full; try again shortly")

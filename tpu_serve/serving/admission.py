"""Bounds what the open calls hold together: places in the queue, and the bytes of their requests."""

from collections.abc import Callable
from http import HTTPStatus

from tpu_serve.serving.errors import CallError
from tpu_serve.serving.job import Job

LARGEST_REQUESTS = 64  # the open calls' requests may add up to this many times --max-request-bytes
SMALL_REQUEST_BYTES = 2**16  # a request of this size is never refused for the bytes that others hold
RESERVED_SHARE = 1 / 16  # of the places, for calls that need only one


class Admission:
    def __init__(self, places: int, max_request_bytes: int, evict: Callable[[Job, CallError], None]) -> None:
        self.capacity, self._evict = places, evict
        self._free_places, self._free_bytes = places, LARGEST_REQUESTS * max_request_bytes
        self._uploading: dict[Job, None] = {}  # the large requests that are still arriving, oldest first

    def require_place(self) -> None:
        if not self._free_places:
            raise _full()

    def add_bytes(self, job: Job, count: int) -> None:
        """When bytes run out, the oldest unfinished uploads give way, so that stalled clients cannot hold them."""
        job.request_bytes += count
        self._free_bytes -= count
        if job.request_bytes > SMALL_REQUEST_BYTES:
            self._uploading[job] = None
            while self._free_bytes < 0 and job in self._uploading:
                self._evict(next(iter(self._uploading)), _full())

    def set_places(self, job: Job, places: int) -> None:
        """A job has no place until its whole request has arrived."""
        available = self._free_places + job.places
        reserved = int(self.capacity * RESERVED_SHARE) if places > 1 and available < self.capacity else 0
        if places > max(available - reserved, job.places):
            raise _full()
        self._uploading.pop(job, None)
        self._free_places, job.places = available - places, places

    def release(self, job: Job) -> None:
        self._uploading.pop(job, None)
        self._free_places += job.places
        self._free_bytes += job.request_bytes


def _full() -> CallError:
    return CallError(HTTPStatus.TOO_MANY_REQUESTS, "the server's queue is full; try again shortly")

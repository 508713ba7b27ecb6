"""Helpers for property tests, which use a fixed seed. FUZZ=20 runs 20 times as many examples, from a fresh seed."""

import os
import signal
from contextlib import contextmanager

from hypothesis import HealthCheck, settings

FACTOR = int(os.environ.get("FUZZ", "1"))


def fuzz(examples):
    """Returns the Hypothesis settings for a test that runs this many examples by default."""
    options = dict(deadline=None, database=None, print_blob=True, suppress_health_check=list(HealthCheck))
    return settings(max_examples=examples * FACTOR, derandomize=FACTOR == 1, **options)


@contextmanager
def no_hang(seconds=60):
    """Fails the test if the block runs for longer than `seconds`."""

    def give_up(*_):
        raise AssertionError("it hangs")

    previous_handler = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous_handler)

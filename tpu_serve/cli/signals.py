"""Signal handlers that end a command reliably.

Python's default, raising an exception at whatever line is running, is unreliable. It crashes extension modules that are
being imported, and the exception is discarded in finalizers and in the callback that JAX adds to every garbage
collection.
"""

import os
import signal
import sys
import threading

INTERRUPTED = 130  # the shell's exit status for a command ended by Ctrl-C
RETRY_SECONDS = 0.05


def exit_on(number: signal.Signals, status: int) -> None:
    """Makes a signal end the process immediately with this exit status.

    The signal's default action is not enough, because a container's first process has no default actions.
    """
    if not _in_background(number):
        signal.signal(number, lambda *_: os._exit(status))


def unwind_on_signals() -> None:
    """Makes SIGINT and SIGTERM raise `KeyboardInterrupt`, and raises it again if Python discards it.

    Use it for work that must clean up, and only once the imports are done. Other discarded exceptions are hidden,
    because each of TensorStore's callbacks would report the same failure.
    """

    def on_discarded(discarded: "sys.UnraisableHookArgs") -> None:
        # Raising it from this hook would discard it again, so a timer sends a new signal.
        if discarded.exc_type is KeyboardInterrupt:
            retry = threading.Timer(RETRY_SECONDS, os.kill, (os.getpid(), signal.SIGTERM))
            retry.daemon = True
            retry.start()

    sys.unraisablehook = on_discarded
    for number in (signal.SIGINT, signal.SIGTERM):
        if not _in_background(number):
            signal.signal(number, signal.default_int_handler)


def _in_background(number: signal.Signals) -> bool:
    """Returns whether this is Ctrl-C in a background job, which the shell has told to ignore it."""
    return number == signal.SIGINT and signal.getsignal(number) == signal.SIG_IGN

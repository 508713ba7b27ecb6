"""Runs `tpu-serve`, and signals it from a finalizer, where Python discards exceptions.

Usage: python badly_timed.py SIGNAL EVENT DETAIL ARGUMENT...

The signal is raised at the first audit event named EVENT whose first argument ends in DETAIL. The remaining arguments
go to `tpu-serve`.
"""

import signal
import sys

from tpu_serve.cli.main import main


class Finalizer:
    def __del__(self):
        signal.raise_signal(signal.Signals[name])


def watch(event, details):
    if pending and event == awaited and str(details[0]).endswith(detail):
        pending.clear()


name, awaited, detail = sys.argv[1:4]
del sys.argv[1:4]
pending = [Finalizer()]
if name == "SIGINT":
    # A background job inherits an ignored SIGINT, so Python's usual handler is restored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(watch)
status = main()
sys.exit("the audit event never happened" if pending else status)

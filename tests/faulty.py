"""Runs `tpu-serve serve` with an engine that a test can break by creating files in the folder $FAULTS.

The file `loading` stalls warm-up, `hold` stalls each step, and `die` makes the next step raise.
"""

import os
import sys
import time
from pathlib import Path

from tpu_serve.cli.main import parse
from tpu_serve.cli.serve import serve
from tpu_serve.engine import engine

FAULTS = Path(os.environ["FAULTS"])


def stall_while(name):
    while (FAULTS / name).exists():
        time.sleep(0.01)


class FaultyEngine(engine.Engine):
    def warm_up(self):
        stall_while("loading")
        super().warm_up()

    def step(self):
        stall_while("hold")
        if (FAULTS / "die").exists():
            raise RuntimeError("the device is gone")
        return super().step()


engine.Engine = FaultyEngine
sys.exit(serve(parse(sys.argv[1:])))

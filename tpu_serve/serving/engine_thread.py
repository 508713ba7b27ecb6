"""Loads the engine and steps it on a dedicated thread, so that the event loop never waits for it."""

import asyncio
import gc
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tpu_serve.engine.request import Generation
from tpu_serve.engine.speculation import SpeculationStats
from tpu_serve.outputs import RequestOutput

if TYPE_CHECKING:
    from tpu_serve.engine.engine import Engine
    from tpu_serve.runner.hosts.group import Hosts

OBJECTS_PER_SEQUENCE = 16  # the Python objects that the steps in flight and their outputs hold for one sequence

Command = tuple[Literal["add", "abort", "stop"], list[Generation]]


def tune_gc(sequences: int) -> None:
    """Freezes the objects made during start-up, and raises the garbage collector's threshold to fit one step.

    Otherwise a large step triggers collections that find nothing, and each full one walks all the start-up objects.
    """
    gc.collect()
    gc.freeze()
    young, *older = gc.get_threshold()
    gc.set_threshold(max(young, OBJECTS_PER_SEQUENCE * sequences), *older)


class EngineStats(NamedTuple):
    """A snapshot of the engine's load, for metrics and gateways."""

    running: int = 0  # sequences
    waiting: int = 0  # sequences
    cache_usage: float = 0.0
    preemptions: int = 0
    drafts: SpeculationStats | None = None  # None without speculative decoding


class EngineThread:
    """Runs the engine's loop. The event loop sends it commands through a queue, and gets results by callback."""

    def __init__(self, make_engine: Callable[[], "Engine"]) -> None:
        self.step_started_at: float | None = None  # None between steps
        self._make_engine, self._loop = make_engine, asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._engine: Engine | None = None
        self._sent = self._received = 0  # Both count sequences. Each has a single writer, so they need no lock.

    def start(
        self,
        on_ready: Callable[["Engine"], None],
        on_step: Callable[[list[RequestOutput]], None],
        on_failure: Callable[[BaseException], None],
    ) -> None:
        """Starts loading the engine. The callbacks are called on the event loop."""
        self._on_ready, self._on_step, self._on_failure = on_ready, on_step, on_failure
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def add(self, generations: list[Generation]) -> None:
        """Queues the prompts of one call for `Engine.add`."""
        self._sent += _count_sequences(generations)
        self._commands.put(("add", generations))

    def abort(self, generation: Generation) -> None:
        self._commands.put(("abort", [generation]))

    def stop(self, timeout: float) -> bool:
        """Asks the thread to stop, and returns whether it did. A loading or hung engine cannot be interrupted."""
        self._commands.put(("stop", []))
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def stats(self) -> EngineStats:
        """Returns the load without pausing the engine. Each figure is one atomic read, at most one step old."""
        if not self._engine:
            return EngineStats()
        scheduler = self._engine.scheduler
        waiting = len(scheduler.waiting) + self._sent - self._received
        drafts = self._engine.speculation_stats if self._engine.config.speculative_config else None
        return EngineStats(len(scheduler.running), waiting, scheduler.cache_usage, scheduler.preemptions, drafts)

    @property
    def hosts(self) -> "Hosts | None":
        return self._engine.hosts if self._engine else None

    def _run(self) -> None:
        try:
            self._engine = engine = self._make_engine()
            with engine.hosts.failing_together():
                self._serve(engine)
            engine.hosts.close()
        except BaseException as error:  # noqa: BLE001  (even a panic in a Rust library must not pass unnoticed)
            self._call_on_loop(self._on_failure, error)

    def _serve(self, engine: "Engine") -> None:
        engine.warm_up()
        tune_gc(engine.plan.limits.sequences)
        self._call_on_loop(self._on_ready, engine)
        while self._apply_commands(engine):
            self.step_started_at = time.monotonic()
            outputs = [generation.take_output() for generation in engine.step()]
            self.step_started_at = None
            self._call_on_loop(self._on_step, outputs)

    def _apply_commands(self, engine: "Engine") -> bool:
        """Applies the queued commands, and waits for more while the engine is idle. Returns False to stop."""
        while engine.idle or not self._commands.empty():
            action, generations = self._commands.get()
            if action == "stop":
                return False
            if action == "add":
                self._received += _count_sequences(generations)
                engine.add(*generations)
            else:
                engine.abort(*generations)
        return True

    def _call_on_loop(self, callback: Callable[[Any], None], argument: Any) -> None:
        with suppress(RuntimeError):  # The loop has closed, and the process is about to end.
            self._loop.call_soon_threadsafe(callback, argument)


def _count_sequences(generations: list[Generation]) -> int:
    return sum(len(generation.completions) for generation in generations)

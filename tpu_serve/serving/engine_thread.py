"""Loads the engine and steps it, on a thread of its own. The event loop never waits for it."""

import asyncio
import gc
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tpu_serve.engine.drafts import DraftCounts
from tpu_serve.engine.request import Generation
from tpu_serve.outputs import RequestOutput

if TYPE_CHECKING:
    from tpu_serve.engine.engine import Engine
    from tpu_serve.runner.hosts.group import Hosts


OBJECTS_A_SEQUENCE = 16  # that the steps in flight and their outputs hold


def calm_collector(sequences: int) -> None:
    """Or a large step sets off collections that find nothing, and each full one walks all that start-up has made."""
    gc.collect()
    gc.freeze()
    young, *older = gc.get_threshold()
    gc.set_threshold(max(young, OBJECTS_A_SEQUENCE * sequences), *older)


class Listener(Protocol):
    """Called on the event loop."""

    def on_ready(self, engine: "Engine") -> None: ...
    def on_step(self, outputs: list[RequestOutput]) -> None: ...
    def on_failure(self, error: BaseException) -> None: ...


class Load(NamedTuple):
    running: int = 0  # sequences
    waiting: int = 0
    cache_usage: float = 0.0
    preemptions: int = 0
    drafts: DraftCounts | None = None  # with speculation


class EngineThread:
    def __init__(self, make_engine: Callable[[], "Engine"], listener: Listener) -> None:
        self.busy_since: float | None = None
        self._make_engine, self._listener, self._loop = make_engine, listener, asyncio.get_running_loop()
        self._orders: queue.SimpleQueue[tuple[list[Generation], bool] | None] = queue.SimpleQueue()
        self._engine: Engine | None = None
        self._sent = self._received = 0  # sequences; each count has one writer
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def add(self, call: list[Generation]) -> None:
        self._sent += _sequences(call)
        self._orders.put((call, True))

    def abort(self, generation: Generation) -> None:
        self._orders.put(([generation], False))

    def load(self) -> Load:
        """Read while the engine steps. Each figure is one atomic read, so it is at worst a step out of date."""
        if not self._engine:
            return Load()
        scheduler = self._engine.scheduler
        waiting = len(scheduler.waiting) + self._sent - self._received
        drafts = self._engine.draft_counts if self._engine.config.speculative_config else None
        return Load(len(scheduler.running), waiting, scheduler.cache_usage, scheduler.preemptions, drafts)

    @property
    def hosts(self) -> "Hosts | None":
        return self._engine.hosts if self._engine else None

    def stop(self, patience: float) -> bool:
        """Whether it has stopped. One that is loading or hung cannot be interrupted."""
        self._orders.put(None)
        self._thread.join(patience)
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            self._engine = engine = self._make_engine()
            with engine.hosts.failing_together():
                self._serve(engine)
            engine.hosts.close()
        except BaseException as error:  # noqa: BLE001  (even a panic in a Rust library must not pass unnoticed)
            self._tell(self._listener.on_failure, error)

    def _serve(self, engine: "Engine") -> None:
        engine.warm_up()
        calm_collector(engine.plan.limits.sequences)
        self._tell(self._listener.on_ready, engine)
        while self._obey_orders(engine):
            self.busy_since = time.monotonic()
            outputs = [generation.take_output() for generation in engine.step()]
            self.busy_since = None
            self._tell(self._listener.on_step, outputs)

    def _obey_orders(self, engine: "Engine") -> bool:
        """Waits until there is something to step. False means stop."""
        while engine.idle or not self._orders.empty():
            if (order := self._orders.get()) is None:
                return False
            generations, wanted = order
            if wanted:
                self._received += _sequences(generations)
                engine.add(*generations)
            else:
                engine.abort(*generations)
        return True

    def _tell(self, callback: Callable[[Any], None], argument: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed, and the process is about to end
            self._loop.call_soon_threadsafe(callback, argument)


def _sequences(generations: list[Generation]) -> int:
    return sum(len(generation.completions) for generation in generations)

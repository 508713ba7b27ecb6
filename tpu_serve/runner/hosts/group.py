"""A group of hosts: they agree, the leader gives orders, and they end together. For a host alone, it does nothing.

Orders go over links of our own, not through a collective, in which an idle group would time out. A thread reads each
link, so a host that dies is noticed at once, even from within a collective. One that only falls silent is left to the
heartbeat of `jax.distributed`, which ends every process.
"""

import atexit
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax

from tpu_serve.config import EngineConfig
from tpu_serve.devices.gpus import Limit
from tpu_serve.devices.hardware import Hardware, find_hardware, keep_libtpu_offline
from tpu_serve.errors import ConfigError, HostError, TpuServeError
from tpu_serve.ports import address
from tpu_serve.runner.hosts import links

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 30
EXIT_SECONDS = 5  # for a refusal to be reported, or for the leader to tell its callers


class Hosts:
    def __init__(self, config: EngineConfig) -> None:
        """Waits until all are there."""
        self.index, self._config = config.process_id or 0, config
        self.failure: TpuServeError | None = None
        self.leaving = False  # a follower has been told to stop
        self._links: dict[int, links.Link] = {}
        self._ended, self._uses_jax = threading.Lock(), False  # whoever takes the lock says how the group ends
        if config.num_processes > 1:
            host, port = config.coordinator
            if self.index:
                self._links = {0: links.join(host, port + 1, self.index, config.num_processes)}
            else:
                links.listen(host, port).close()  # JAX would crash, were it taken
                self._links = links.gather(host, port + 1, config.num_processes)
        self._inboxes: dict[int, queue.SimpleQueue[Any]] = {index: queue.SimpleQueue() for index in self._links}
        for index in self._links:
            threading.Thread(target=self._listen, args=(index,), name=f"host {index}", daemon=True).start()

    @property
    def several(self) -> bool:
        return bool(self._links)

    def agree(self, facts: Mapping[str, Any]) -> None:
        """Waits for all. If a fact differs on some host, each refuses to start."""
        ours = {name: str(value) for name, value in facts.items()}
        if self.index:
            self.send(["facts", ours])
            self._receive(0)
            return
        for index in sorted(self._links):
            theirs = self._receive(index)[1]
            if differing := [name for name, value in ours.items() if theirs.get(name) != value]:
                each = (
                    f"{name} is {ours[name]} on host 0, but {theirs.get(name)} on host {index}" for name in differing
                )
                raise self._fail(ConfigError(f"the hosts disagree: {'; '.join(each)}"))
        self.send(["agreed"])

    def find_hardware(self) -> Hardware:
        if not self.several:
            return find_hardware(self._config)
        keep_libtpu_offline()
        self._uses_jax = True
        if not jax.distributed.is_initialized():
            self._start_jax()
        atexit.register(self._at_exit)  # before JAX's own handler, which waits for the others
        alone = find_hardware(self._config)  # all must start their back ends together, before any waits for a message
        if self.index:
            self.send(["memory", alone.memory, alone.limit and list(alone.limit)])
            _, leader, memory, limit = self._receive(0)
        else:
            leader = alone.devices[0].process_index  # a TPU numbers its hosts by their place in the slice
            each = [(alone.memory, alone.limit), *(self._receive(index)[1:] for index in sorted(self._links))]
            memory = min((memory for memory, _ in each if memory), default=None)  # all must make the same plan
            limit = min((Limit(*limit) for _, limit in each if limit), default=None)
            self.send(["leader", leader, memory, limit and list(limit)])
        return replace(find_hardware(self._config, leader), memory=memory, limit=limit and Limit(*limit))

    def send(self, message: list[Any]) -> None:
        """From the leader to all, or from a follower to the leader."""
        if self.failure:
            raise self.failure
        self._tell(message)

    def orders(self) -> Iterator[list[Any]]:
        while (order := self._receive(0)) != ["close"]:
            yield order

    def ask_to_leave(self) -> None:
        self._tell(["leaving"])

    def close(self) -> None:
        if self._ended.acquire(blocking=False):
            self._tell(["close"])

    def leave(self) -> None:
        """Lets the others exit while this process goes on. JAX would hold them, and after a while abort all."""
        if self._uses_jax and not self.failure:
            jax.distributed.shutdown()

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.several:
                self._report(error)
            raise

    def _start_jax(self) -> None:
        host, port = self._config.coordinator
        jax.config.update("jax_enable_preemption_service", False)  # it would take over SIGTERM
        try:
            jax.distributed.initialize(
                address(host, port),
                self._config.num_processes,
                self.index,
                cluster_detection_method="deactivate",
                coordinator_bind_address=address(links.bind_address(host), port),
                heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            )
        except RuntimeError as error:
            raise ConfigError(f"the hosts cannot be joined: {error}") from None

    def _tell(self, message: list[Any]) -> None:
        if self.several:
            encoded = links.encode(message)
            for link in self._links.values():
                link.send(encoded)

    def _receive(self, index: int) -> list[Any]:
        message = None if self.failure else self._inboxes[index].get()
        if self.failure:
            raise self.failure
        return message  # type: ignore[return-value]

    def _listen(self, index: int) -> None:
        while message := self._links[index].receive():
            match message:
                case ["refused", reason]:
                    self._fail(ConfigError(reason))
                case ["failed", reason]:
                    self._fail(HostError(reason))
                case ["leaving"]:
                    self.leaving = True
                case ["close"]:
                    self._ended.acquire(blocking=False)
                    self._inboxes[index].put(message)
                case _:
                    self._inboxes[index].put(message)
        self._fail(HostError(f"host {index} is gone"))

    def _report(self, error: BaseException) -> None:
        if isinstance(error, TpuServeError):
            self._fail(ConfigError(f"host {self.index}: {error}"))
        else:
            self._fail(HostError(f"host {self.index} has failed: {error!r}"))

    def _fail(self, failure: TpuServeError) -> TpuServeError:
        if self._ended.acquire(blocking=False):
            self.failure, is_refusal = failure, isinstance(failure, ConfigError)
            if not is_refusal:
                logger.error("The group is ending: %s.", failure)
            if self._uses_jax:  # where a thread may wait for ever, and so may the interpreter's exit
                timer = threading.Timer(EXIT_SECONDS, _exit, (failure,))
                timer.daemon = True
                timer.start()
            for inbox in self._inboxes.values():
                inbox.put(None)
            self._tell(["refused" if is_refusal else "failed", str(failure)])
            if self._uses_jax and self.index and not is_refusal:  # a follower has no callers to tell
                _exit(failure)
        return self.failure or failure

    def _at_exit(self) -> None:
        if uncaught := getattr(sys, "last_value", None):
            self._report(uncaught)
        self.close()


def _exit(failure: TpuServeError) -> None:
    if isinstance(failure, ConfigError):
        logger.error("The group is ending: %s.", failure)
    os._exit(2 if isinstance(failure, ConfigError) else 1)

"""Coordinates the hosts that run one model. Host 0, the leader, schedules; the followers run the calls that it sends.

The calls travel over TCP connections (links.py) and not through a collective, which would time out while the group is
idle. A thread reads each connection, so a host that dies is noticed immediately, even during a collective. A host that
hangs without closing its connection is left to the heartbeat of `jax.distributed`, which ends every process.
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
# After a failure, the process has this long to report a configuration error or, on the leader, to notify its clients.
EXIT_SECONDS = 5


class Hosts:
    """This process's membership in the group of hosts. With a single host, there is nothing to coordinate.

    The constructor blocks until all hosts have connected.
    """

    def __init__(self, config: EngineConfig) -> None:
        self.index, self._config = config.process_id or 0, config
        self.failure: TpuServeError | None = None
        self.shutdown_requested = False  # set on the leader when a follower has received a signal to stop
        self._links: dict[int, links.Link] = {}
        # `_ended` is acquired once and never released. The thread that gets it decides how the group ends.
        self._ended, self._uses_jax = threading.Lock(), False
        if config.num_processes > 1:
            host, port = config.coordinator
            if self.index:
                self._links = {0: links.join(host, port + 1, self.index, config.num_processes)}
            else:
                links.listen(host, port).close()  # checks that the port is free, or JAX would crash
                self._links = links.accept_followers(host, port + 1, config.num_processes)
        self._inboxes: dict[int, queue.SimpleQueue[Any]] = {index: queue.SimpleQueue() for index in self._links}
        for index in self._links:
            threading.Thread(target=self._read_link, args=(index,), name=f"host {index}", daemon=True).start()

    @property
    def is_multi_host(self) -> bool:
        """Whether the group has more than one host."""
        return bool(self._links)

    def agree(self, facts: Mapping[str, Any]) -> None:
        """Waits for all hosts, and compares their `facts`. If any value differs, every host raises `ConfigError`."""
        local = {name: str(value) for name, value in facts.items()}
        if self.index:
            self.send(["facts", local])
            self._receive(0)
            return
        for index in sorted(self._links):
            remote = self._receive(index)[1]
            if differing := [name for name, value in local.items() if remote.get(name) != value]:
                differences = (
                    f"{name} is {local[name]} on host 0, but {remote.get(name)} on host {index}" for name in differing
                )
                raise self._fail(ConfigError(f"the hosts disagree: {'; '.join(differences)}"))
        self.send(["agreed"])

    def find_hardware(self) -> Hardware:
        """Starts `jax.distributed`, and returns the devices of all hosts with the smallest memory limit of any."""
        if not self.is_multi_host:
            return find_hardware(self._config)
        keep_libtpu_offline()
        self._uses_jax = True
        if not jax.distributed.is_initialized():
            self._init_jax_distributed()
        # This runs before JAX's own exit handler, which waits for the other hosts.
        atexit.register(self._at_exit)
        # All hosts must start their back ends together, before any of them waits for a message.
        this_host = find_hardware(self._config)
        if self.index:
            self.send(["memory", this_host.memory, this_host.limit and list(this_host.limit)])
            _, leader, memory, limit = self._receive(0)
        else:
            # This need not be 0, because TPU hosts are numbered by their position in the slice.
            leader = this_host.devices[0].process_index
            per_host = [
                (this_host.memory, this_host.limit),
                *(self._receive(index)[1:] for index in sorted(self._links)),
            ]
            # All hosts use the minimum, because they must make the same plan.
            memory = min((memory for memory, _ in per_host if memory), default=None)
            limit = min((Limit(*limit) for _, limit in per_host if limit), default=None)
            self.send(["leader", leader, memory, limit and list(limit)])
        return replace(find_hardware(self._config, leader), memory=memory, limit=limit and Limit(*limit))

    def send(self, message: list[Any]) -> None:
        """Sends a message from the leader to all followers, or from a follower to the leader."""
        if self.failure:
            raise self.failure
        self._send_to_peers(message)

    def commands(self) -> Iterator[list[Any]]:
        """On a follower, yields the calls that the leader sends, until the leader closes the group."""
        while (order := self._receive(0)) != ["close"]:
            yield order

    def request_shutdown(self) -> None:
        """On a follower, asks the leader to drain its requests and shut the group down."""
        self._send_to_peers(["leaving"])

    def close(self) -> None:
        """Tells the other hosts that the group is ending normally, unless it has already ended."""
        if self._ended.acquire(blocking=False):
            self._send_to_peers(["close"])

    def leave(self) -> None:
        """Shuts down `jax.distributed`, so that the other hosts can exit while this process keeps running.

        Otherwise JAX would make them wait for this process, and eventually abort all of them.
        """
        if self._uses_jax and not self.failure:
            jax.distributed.shutdown()

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Returns a context in which any exception ends the whole group."""
        try:
            yield
        except BaseException as error:
            if self.is_multi_host:
                self._fail_with_local_error(error)
            raise

    def _init_jax_distributed(self) -> None:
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

    def _send_to_peers(self, message: list[Any]) -> None:
        if self.is_multi_host:
            encoded = links.encode(message)
            for link in self._links.values():
                link.send(encoded)

    def _receive(self, index: int) -> list[Any]:
        message = None if self.failure else self._inboxes[index].get()
        if self.failure:
            raise self.failure
        return message  # type: ignore[return-value]

    def _read_link(self, index: int) -> None:
        """Runs on a thread: handles one host's control messages, and queues the rest for `_receive`."""
        while message := self._links[index].receive():
            match message:
                case ["refused", reason]:
                    self._fail(ConfigError(reason))
                case ["failed", reason]:
                    self._fail(HostError(reason))
                case ["leaving"]:
                    self.shutdown_requested = True
                case ["close"]:
                    self._ended.acquire(blocking=False)
                    self._inboxes[index].put(message)
                case _:
                    self._inboxes[index].put(message)
        self._fail(HostError(f"host {index} is gone"))

    def _fail_with_local_error(self, error: BaseException) -> None:
        if isinstance(error, TpuServeError):
            self._fail(ConfigError(f"host {self.index}: {error}"))
        else:
            self._fail(HostError(f"host {self.index} has failed: {error!r}"))

    def _fail(self, failure: TpuServeError) -> TpuServeError:
        """Ends the group with this failure unless it has already ended, and returns the failure to raise."""
        if self._ended.acquire(blocking=False):
            self.failure, is_config_error = failure, isinstance(failure, ConfigError)
            if not is_config_error:
                logger.error("The group is ending: %s.", failure)
            # A thread may be stuck in a collective forever, and so may the interpreter's exit.
            if self._uses_jax:
                timer = threading.Timer(EXIT_SECONDS, _exit, (failure,))
                timer.daemon = True
                timer.start()
            for inbox in self._inboxes.values():
                inbox.put(None)
            self._send_to_peers(["refused" if is_config_error else "failed", str(failure)])
            if self._uses_jax and self.index and not is_config_error:  # a follower has no clients to notify
                _exit(failure)
        return self.failure or failure

    def _at_exit(self) -> None:
        if uncaught := getattr(sys, "last_value", None):
            self._fail_with_local_error(uncaught)
        self.close()


def _exit(failure: TpuServeError) -> None:
    if isinstance(failure, ConfigError):
        logger.error("The group is ending: %s.", failure)
    os._exit(2 if isinstance(failure, ConfigError) else 1)

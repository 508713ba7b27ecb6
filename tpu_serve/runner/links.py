"""The connections between the leader and each follower. A message is its length, then msgpack with numpy arrays."""

import ipaddress
import logging
import socket
import threading
import time
from contextlib import suppress
from typing import Any

from flax.serialization import msgpack_restore, msgpack_serialize

from tpu_serve import ports
from tpu_serve.errors import ConfigError, HostError

logger = logging.getLogger(__name__)

JOIN_SECONDS = 900  # the others may still be waiting for a node, or pulling an image
GREETING, GREETING_SECONDS = b"tpu-serve host\n", 5
RETRY_SECONDS = 0.2


def encode(message: list[Any]) -> bytes:
    body = msgpack_serialize(message)
    return len(body).to_bytes(8, "little") + body


class Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # or a firewall forgets an idle one
        if hasattr(socket, "TCP_KEEPIDLE"):
            for option, value in ((socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 6)):
                connection.setsockopt(socket.IPPROTO_TCP, option, value)
        self._connection, self._stream, self._sending = connection, connection.makefile("rb"), threading.RLock()

    def send(self, encoded: bytes) -> None:
        with self._sending, suppress(OSError):  # whoever receives on this link learns of it
            self._connection.sendall(encoded)

    def receive(self) -> Any:
        """None once the other end is gone."""
        with suppress(OSError):
            size = int.from_bytes(self._stream.read(8), "little")
            if size and len(body := self._stream.read(size)) == size:
                return msgpack_restore(body)
        self._stream.close()
        self._connection.close()
        return None


def bind_address(host: str) -> str:
    """A pod's own name may not resolve yet, so all but loopback means every interface."""
    with suppress(ValueError):
        if ipaddress.ip_address(host).is_loopback:
            return host
    return "127.0.0.1" if host == "localhost" else "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def listen(host: str, port: int) -> socket.socket:
    return ports.listen(bind_address(host), port, "coordinator_address")


def gather(host: str, port: int, count: int) -> dict[int, Link]:
    """The leader's links, by process id."""
    links: dict[int, Link] = {}
    deadline = time.monotonic() + JOIN_SECONDS
    with listen(host, port) as listener:
        listener.settimeout(1)
        logger.info("Waiting for %d more host(s) on port %d.", count - 1, port)
        while missing := sorted(set(range(1, count)) - links.keys()):
            if time.monotonic() > deadline:
                raise HostError(f"host(s) {', '.join(map(str, missing))} did not join within {JOIN_SECONDS} s")
            if not (greeted := _greeted(listener)):
                continue
            link, index, their_count = greeted
            if their_count != count:
                fault = f"num_processes is {count} on host 0, but {their_count} on host {index}"
                for each in (*links.values(), link):
                    each.send(encode(["refused", fault]))
                raise ConfigError(fault)
            if index in links:  # it may have been restarted; if not, the earlier one is there to hear this
                logger.warning("A second host has the process_id %d, and takes the place of the first.", index)
                links[index].send(encode(["refused", f"two hosts have the process_id {index}"]))
            links[index] = link
    return links


def join(host: str, port: int, index: int, count: int) -> Link:
    logger.info("Joining host 0 at %s, port %d.", host, port)
    deadline = time.monotonic() + JOIN_SECONDS
    while True:
        try:
            connection = socket.create_connection((host, port), GREETING_SECONDS)
            connection.sendall(GREETING + index.to_bytes(4, "little") + count.to_bytes(4, "little"))
            return Link(connection)
        except OSError as error:
            if time.monotonic() > deadline:
                raise HostError(f"host 0 did not answer on {host}:{port} within {JOIN_SECONDS} s: {error}") from None
            time.sleep(RETRY_SECONDS)


def _greeted(listener: socket.socket) -> tuple[Link, int, int] | None:
    """The next caller, with its process id and its number of processes. A probe or a scanner is passed over."""
    with suppress(OSError):
        connection, _ = listener.accept()
        connection.settimeout(GREETING_SECONDS)
        greeting = connection.recv(len(GREETING) + 8, socket.MSG_WAITALL)
        index, count = (int.from_bytes(part, "little") for part in (greeting[-8:-4], greeting[-4:]))
        if greeting[:-8] == GREETING and 0 < index < count:
            return Link(connection), index, count
        connection.close()
    return None

"""The connections between the leader and each follower. A message is its length, then msgpack with numpy arrays."""

import ipaddress
import logging
import os
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress
from typing import Any

from flax.serialization import msgpack_restore, msgpack_serialize

from tpu_serve import ports
from tpu_serve.errors import ConfigError, HostError
from tpu_serve.runner.hosts.handshake import SECRET_VARIABLE, Reception, introduce

logger = logging.getLogger(__name__)

JOIN_SECONDS = 900  # the others may still be waiting for a node, or pulling an image
CONNECT_SECONDS, HANDSHAKE_SECONDS, RETRY_SECONDS = 5, 60, 0.2
MIN_SECRET_BYTES = 16  # whoever overhears a handshake can try guesses at leisure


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
    secret, deadline = _secret(host), time.monotonic() + JOIN_SECONDS
    with listen(host, port) as listener, closing(Reception(listener, secret)) as reception:
        logger.info("Waiting for %d more host(s) on port %d.", count - 1, port)
        while missing := sorted(set(range(1, count)) - links.keys()):
            if time.monotonic() > deadline:
                raise HostError(f"host(s) {', '.join(map(str, missing))} did not join within {JOIN_SECONDS} s")
            for connection, index, their_count in reception.poll(timeout=1):
                link = Link(connection)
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
    secret, deadline = _secret(host), time.monotonic() + JOIN_SECONDS
    logger.info("Joining host 0 at %s, port %d.", host, port)
    while True:
        try:
            with ExitStack() as on_failure:
                connection = on_failure.enter_context(socket.create_connection((host, port), CONNECT_SECONDS))
                connection.settimeout(HANDSHAKE_SECONDS)
                introduce(connection, secret, index, count)
                on_failure.pop_all()
            return Link(connection)
        except OSError as error:
            if time.monotonic() > deadline:
                raise HostError(f"host 0 did not answer on {host}:{port} within {JOIN_SECONDS} s: {error}") from None
            time.sleep(RETRY_SECONDS)


def _secret(host: str) -> bytes:
    """It is a variable and not a setting, since settings appear in process lists, in plans and in errors."""
    secret = os.fsencode(os.environ.get(SECRET_VARIABLE, ""))
    cure = f"set {SECRET_VARIABLE} to the same value on every host, such as the output of `openssl rand -hex 32`"
    if not secret and not ipaddress.ip_address(bind_address(host)).is_loopback:
        raise ConfigError(f"hosts that meet at {host}, which is not a loopback address, need a shared secret; {cure}")
    if 0 < len(secret) < MIN_SECRET_BYTES:
        raise ConfigError(f"the group's secret must have at least {MIN_SECRET_BYTES} bytes; {cure}")
    return secret

"""The TCP connections between the leader and each follower."""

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
from tpu_serve.runner.hosts.handshake import SECRET_VARIABLE, HandshakeServer, authenticate

logger = logging.getLogger(__name__)

JOIN_SECONDS = 900  # other hosts may still be waiting for a node, or pulling a container image
CONNECT_SECONDS, HANDSHAKE_SECONDS, RETRY_SECONDS = 5, 60, 0.2
MIN_SECRET_BYTES = 16  # an eavesdropper on a handshake can try guesses offline


def encode(message: list[Any]) -> bytes:
    """Frames a message as an 8-byte length followed by msgpack. The message may contain numpy arrays."""
    body = msgpack_serialize(message)
    return len(body).to_bytes(8, "little") + body


class Link:
    """An authenticated connection to another host. Any thread may send, and one thread receives."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Without keepalives, a firewall would drop an idle connection.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):
            for option, value in ((socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 6)):
                connection.setsockopt(socket.IPPROTO_TCP, option, value)
        self._connection, self._stream, self._sending = connection, connection.makefile("rb"), threading.RLock()

    def send(self, encoded: bytes) -> None:
        with self._sending, suppress(OSError):  # the receiving thread notices a broken connection
            self._connection.sendall(encoded)

    def receive(self) -> Any:
        """Returns the next message, or None once the other host has disconnected."""
        with suppress(OSError):
            size = int.from_bytes(self._stream.read(8), "little")
            if size and len(body := self._stream.read(size)) == size:
                return msgpack_restore(body)
        self._stream.close()
        self._connection.close()
        return None


def bind_address(host: str) -> str:
    """Returns the address to listen on: a loopback address as it is, and all interfaces for any other host.

    The host's name is not used because a pod's own name may not resolve yet.
    """
    with suppress(ValueError):
        if ipaddress.ip_address(host).is_loopback:
            return host
    return "127.0.0.1" if host == "localhost" else "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def listen(host: str, port: int) -> socket.socket:
    return ports.listen(bind_address(host), port, "coordinator_address")


def accept_followers(host: str, port: int, count: int) -> dict[int, Link]:
    """On the leader, waits until all `count - 1` followers have joined, and returns their links by process id."""
    links: dict[int, Link] = {}
    secret, deadline = _secret(host), time.monotonic() + JOIN_SECONDS
    with listen(host, port) as listener, closing(HandshakeServer(listener, secret)) as handshakes:
        logger.info("Waiting for %d more host(s) on port %d.", count - 1, port)
        while missing := sorted(set(range(1, count)) - links.keys()):
            if time.monotonic() > deadline:
                raise HostError(f"host(s) {', '.join(map(str, missing))} did not join within {JOIN_SECONDS} s")
            for connection, index, follower_count in handshakes.poll(timeout=1):
                link = Link(connection)
                if follower_count != count:
                    problem = f"num_processes is {count} on host 0, but {follower_count} on host {index}"
                    for peer in (*links.values(), link):
                        peer.send(encode(["refused", problem]))
                    raise ConfigError(problem)
                # The follower may have restarted. If instead two hosts have this id, the earlier one is refused.
                if index in links:
                    logger.warning("A second host has the process_id %d, and takes the place of the first.", index)
                    links[index].send(encode(["refused", f"two hosts have the process_id {index}"]))
                links[index] = link
    return links


def join(host: str, port: int, index: int, count: int) -> Link:
    """On a follower, connects to the leader, retrying until the leader answers or the time runs out."""
    secret, deadline = _secret(host), time.monotonic() + JOIN_SECONDS
    logger.info("Joining host 0 at %s, port %d.", host, port)
    while True:
        try:
            with ExitStack() as on_failure:
                connection = on_failure.enter_context(socket.create_connection((host, port), CONNECT_SECONDS))
                connection.settimeout(HANDSHAKE_SECONDS)
                authenticate(connection, secret, index, count)
                on_failure.pop_all()
            return Link(connection)
        except OSError as error:
            if time.monotonic() > deadline:
                raise HostError(f"host 0 did not answer on {host}:{port} within {JOIN_SECONDS} s: {error}") from None
            time.sleep(RETRY_SECONDS)


def _secret(host: str) -> bytes:
    """Returns the group's secret, which may be empty only on loopback.

    It is an environment variable and not a setting, because settings appear in process lists, plans and errors.
    """
    secret = os.fsencode(os.environ.get(SECRET_VARIABLE, ""))
    advice = f"set {SECRET_VARIABLE} to the same value on every host, such as the output of `openssl rand -hex 32`"
    if not secret and not ipaddress.ip_address(bind_address(host)).is_loopback:
        raise ConfigError(f"hosts that meet at {host}, which is not a loopback address, need a shared secret; {advice}")
    if 0 < len(secret) < MIN_SECRET_BYTES:
        raise ConfigError(f"the group's secret must have at least {MIN_SECRET_BYTES} bytes; {advice}")
    return secret

"""The handshake in which a follower and the leader prove that they know the group's secret, without sending it.

1. The leader sends every peer that connects a challenge: the greeting and a random nonce.
2. The follower answers with a nonce of its own, its process id and the number of processes, and its proof.
3. If that proof is right, the leader sends its own. Otherwise it sends zeros, which reveal nothing.

A proof is an HMAC of the sender's role and all that came before, so it can be neither replayed nor reflected.
"""

import hmac
import logging
import secrets
import selectors
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from tpu_serve.errors import ConfigError

logger = logging.getLogger(__name__)

SECRET_VARIABLE = "TPU_SERVE_GROUP_SECRET"
GREETING = b"tpu-serve host 0\n"
NONCE_BYTES = PROOF_BYTES = 32
INTRODUCTION = struct.Struct(f"<{NONCE_BYTES}sII")  # the follower's nonce, its process id and the number of processes
# Beyond this many unfinished handshakes, the oldest is dropped. If that was a real follower, it reconnects.
MAX_PENDING = 256


class Follower(NamedTuple):
    """A peer that has proved that it knows the secret."""

    connection: socket.socket
    process_id: int
    num_processes: int


@dataclass
class _PendingPeer:
    """An unfinished handshake: the challenge that was sent, and the part of the answer received so far."""

    challenge: bytes
    answer: bytes = b""


def authenticate(connection: socket.socket, secret: bytes, process_id: int, num_processes: int) -> None:
    """Runs the follower's side of the handshake. An `OSError` means that reconnecting may succeed."""
    challenge = _read_exactly(connection, len(GREETING) + NONCE_BYTES)
    if not challenge.startswith(GREETING):
        raise ConfigError("the port after coordinator_address's belongs to another program than tpu-serve's host 0")
    introduction = INTRODUCTION.pack(secrets.token_bytes(NONCE_BYTES), process_id, num_processes)
    connection.sendall(introduction + _proof(secret, b"follower", challenge + introduction))
    if not hmac.compare_digest(
        _read_exactly(connection, PROOF_BYTES), _proof(secret, b"leader", challenge + introduction)
    ):
        raise ConfigError(f"host 0 does not have this host's {SECRET_VARIABLE}; give every host the same one")


class HandshakeServer:
    """Runs the leader's side of the handshake, with all peers at once so that a slow or silent one delays no other."""

    def __init__(self, listener: socket.socket, secret: bytes) -> None:
        self._listener, self._secret, self._warned = listener, secret, False
        self._pending: dict[socket.socket, _PendingPeer] = {}  # oldest first
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def poll(self, timeout: float) -> list[Follower]:
        """Waits up to `timeout` seconds for activity, and returns the peers that have just authenticated."""
        ready = {key.fileobj for key, _ in self._selector.select(timeout)}
        followers = [self._read_answer(connection) for connection in list(self._pending) if connection in ready]
        if self._listener in ready:
            self._accept()
        return [follower for follower in followers if follower]

    def close(self) -> None:
        for connection in self._pending:
            connection.close()
        self._selector.close()

    def _accept(self) -> None:
        if len(self._pending) >= MAX_PENDING:
            self._stop_tracking(next(iter(self._pending))).close()
        with suppress(OSError):  # a peer that has already disconnected is dropped at the next read
            connection, _ = self._listener.accept()
            connection.setblocking(False)
            self._selector.register(connection, selectors.EVENT_READ)
            self._pending[connection] = pending = _PendingPeer(GREETING + secrets.token_bytes(NONCE_BYTES))
            connection.sendall(pending.challenge)

    def _read_answer(self, connection: socket.socket) -> Follower | None:
        """Reads what has arrived of a peer's answer, and returns the follower once the answer is complete and valid."""
        pending, size = self._pending[connection], INTRODUCTION.size + PROOF_BYTES
        with suppress(OSError):
            received = connection.recv(size - len(pending.answer))
            pending.answer += received
            if received and len(pending.answer) < size:
                return None
            if received and (claim := self._verify(connection, pending)):
                return Follower(self._stop_tracking(connection), *claim)
        self._stop_tracking(connection).close()
        return None

    def _verify(self, connection: socket.socket, pending: _PendingPeer) -> tuple[int, int] | None:
        """Checks a complete answer and replies to it. If it is valid, returns its process id and process count."""
        introduction, proof = pending.answer[: INTRODUCTION.size], pending.answer[INTRODUCTION.size :]
        _, process_id, num_processes = INTRODUCTION.unpack(introduction)
        proved = hmac.compare_digest(proof, _proof(self._secret, b"follower", pending.challenge + introduction))
        if proved and 0 < process_id < num_processes:
            connection.sendall(_proof(self._secret, b"leader", pending.challenge + introduction))
            return process_id, num_processes
        if not self._warned:  # only once, so that unauthenticated peers cannot fill the log
            peer, self._warned = connection.getpeername()[0], True
            logger.warning("A caller from %s does not have this host's %s, and was turned away.", peer, SECRET_VARIABLE)
        connection.sendall(bytes(PROOF_BYTES))
        return None

    def _stop_tracking(self, connection: socket.socket) -> socket.socket:
        self._selector.unregister(connection)
        del self._pending[connection]
        return connection


def _proof(secret: bytes, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(secret, role + transcript, "sha256")


def _read_exactly(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (received := connection.recv(size - len(data))):
            raise ConnectionResetError("the connection was closed during the handshake")
        data += received
    return data

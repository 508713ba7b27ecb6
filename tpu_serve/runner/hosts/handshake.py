"""How a follower and its leader prove to each other that they hold the group's secret, without sending it.

1. The leader sends every caller a challenge: the greeting and a random nonce.
2. The follower answers with a nonce of its own, its process id and the number of processes, and its proof.
3. If that proof is right, the leader sends its own. Otherwise it sends zeros, from which a stranger learns nothing.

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
INTRODUCTION = struct.Struct(f"<{NONCE_BYTES}sII")
MAX_CALLERS = 256  # beyond these the oldest is dropped. If that was a follower, it calls again


class Follower(NamedTuple):
    connection: socket.socket
    process_id: int
    num_processes: int


@dataclass
class _Caller:
    challenge: bytes
    answer: bytes = b""


def introduce(connection: socket.socket, secret: bytes, process_id: int, num_processes: int) -> None:
    """The follower's side. After an OSError it is worth calling again."""
    challenge = _read(connection, len(GREETING) + NONCE_BYTES)
    if not challenge.startswith(GREETING):
        raise ConfigError("the port after coordinator_address's belongs to another program than tpu-serve's host 0")
    introduction = INTRODUCTION.pack(secrets.token_bytes(NONCE_BYTES), process_id, num_processes)
    connection.sendall(introduction + _proof(secret, b"follower", challenge + introduction))
    if not hmac.compare_digest(_read(connection, PROOF_BYTES), _proof(secret, b"leader", challenge + introduction)):
        raise ConfigError(f"host 0 does not have this host's {SECRET_VARIABLE}; give every host the same one")


class Reception:
    """The leader's side. It serves all callers at once, so a silent or slow one delays nobody."""

    def __init__(self, listener: socket.socket, secret: bytes) -> None:
        self._listener, self._secret, self._warned = listener, secret, False
        self._callers: dict[socket.socket, _Caller] = {}  # oldest first
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def poll(self, timeout: float) -> list[Follower]:
        """Returns the callers that have just proved the secret, if any."""
        ready = {key.fileobj for key, _ in self._selector.select(timeout)}
        followers = [self._hear(connection) for connection in list(self._callers) if connection in ready]
        if self._listener in ready:
            self._accept()
        return [follower for follower in followers if follower]

    def close(self) -> None:
        for connection in self._callers:
            connection.close()
        self._selector.close()

    def _accept(self) -> None:
        if len(self._callers) >= MAX_CALLERS:
            self._release(next(iter(self._callers))).close()
        with suppress(OSError):  # a caller that is gone already is dropped when it is next heard
            connection, _ = self._listener.accept()
            connection.setblocking(False)
            self._selector.register(connection, selectors.EVENT_READ)
            self._callers[connection] = caller = _Caller(GREETING + secrets.token_bytes(NONCE_BYTES))
            connection.sendall(caller.challenge)

    def _hear(self, connection: socket.socket) -> Follower | None:
        caller, size = self._callers[connection], INTRODUCTION.size + PROOF_BYTES
        with suppress(OSError):
            received = connection.recv(size - len(caller.answer))
            caller.answer += received
            if received and len(caller.answer) < size:
                return None
            if received and (claim := self._judge(connection, caller)):
                return Follower(self._release(connection), *claim)
        self._release(connection).close()
        return None

    def _judge(self, connection: socket.socket, caller: _Caller) -> tuple[int, int] | None:
        """Replies to a complete answer. Returns its process id and number of processes, if they can be believed."""
        introduction, proof = caller.answer[: INTRODUCTION.size], caller.answer[INTRODUCTION.size :]
        _, process_id, num_processes = INTRODUCTION.unpack(introduction)
        proved = hmac.compare_digest(proof, _proof(self._secret, b"follower", caller.challenge + introduction))
        if proved and 0 < process_id < num_processes:
            connection.sendall(_proof(self._secret, b"leader", caller.challenge + introduction))
            return process_id, num_processes
        if not self._warned:  # only once, or strangers could fill the log
            peer, self._warned = connection.getpeername()[0], True
            logger.warning("A caller from %s does not have this host's %s, and was turned away.", peer, SECRET_VARIABLE)
        connection.sendall(bytes(PROOF_BYTES))
        return None

    def _release(self, connection: socket.socket) -> socket.socket:
        self._selector.unregister(connection)
        del self._callers[connection]
        return connection


def _proof(secret: bytes, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(secret, role + transcript, "sha256")


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (received := connection.recv(size - len(data))):
            raise ConnectionResetError("the connection was closed during the handshake")
        data += received
    return data

"""Runs the HTTP routes on uvicorn."""

import asyncio
import ipaddress
import socket
import ssl
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tpu_serve.serving import limits
from tpu_serve.serving.http.app import make_app
from tpu_serve.serving.service import Service

IDLE_CONNECTION_SECONDS = 75  # Clients drop idle connections sooner, so none sends into one that is closing.
BACKLOG = 2**16 - 1  # The kernel lowers this to its limit. A client that finds it full waits seconds to retry.
ACCEPTS_PER_ITERATION = 32


class _Connection(HttpToolsProtocol):
    """An HTTP connection that limits the time and the size of a request's headers, which uvicorn does not."""

    def __init__(self, timeout: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._header_timeout = timeout
        self._header_bytes: int | None = 0  # None while a body is being read
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._timer = self.loop.call_later(self._header_timeout, transport.close)

    def connection_lost(self, error: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(error)

    def data_received(self, data: bytes | memoryview) -> None:
        data = bytes(data)  # uvicorn before 0.59 declares bytes only
        while data and not self.transport.is_closing():
            size = len(data)
            if self._header_bytes is not None:  # The parser gets no more bytes than the headers' limit still allows.
                size = min(size, limits.HEADER_BYTES - self._header_bytes)
                self._header_bytes += size
                self._timer = self._timer or self.loop.call_later(self._header_timeout, self.transport.close)
            super().data_received(data[:size])
            data = data[size:]
            if self._header_bytes == limits.HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers are over the limit of {limits.HEADER_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._stop_timer()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None


class HttpServer(uvicorn.Server):
    """Serves the routes on a socket that is already listening."""

    def __init__(self, service: Service, listener: socket.socket, grace: int) -> None:
        settings = service.config
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that never reads, and its unsent data.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(settings.client_timeout * 1000))
        config = uvicorn.Config(
            make_app(service, ipaddress.ip_address(listener.getsockname()[0]).is_loopback),
            backlog=BACKLOG,
            http=cast(Any, partial(_Connection, settings.client_timeout)),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=grace,
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
            ssl_ca_certs=settings.ssl_ca_certs,
            ssl_cert_reqs=ssl.CERT_REQUIRED if settings.ssl_ca_certs else ssl.CERT_NONE,
        )
        super().__init__(config)
        self._listener = listener

    async def serve_forever(self) -> None:
        """Serves until `should_exit` is set.

        libuv accepts one connection per file descriptor in each iteration of the event loop, so the listener is
        duplicated. Otherwise a liveness probe behind a burst of connections would wait thousands of iterations.
        """
        await self.serve([self._listener, *(self._listener.dup() for _ in range(ACCEPTS_PER_ITERATION - 1))])

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # lifecycle.py handles the signals.

"""The routes on uvicorn."""

import socket
import ssl
from contextlib import AbstractContextManager, nullcontext

import uvicorn

from tpu_serve.serving.http.app import make_app
from tpu_serve.serving.service import Service

IDLE_CONNECTION_SECONDS = 75  # longer than clients keep theirs, so that none sends into one that is closing


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service, listener: socket.socket, grace: int) -> None:
        settings = service.config
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that never reads, with what waits for it
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(settings.client_timeout * 1000))
        config = uvicorn.Config(
            make_app(service),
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

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # they are the drain's

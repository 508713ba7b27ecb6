"""Starts and stops the server.

It listens at once, becomes ready after warm-up, drains on a signal, and exits if the engine fails.
"""

import asyncio
import ipaddress
import logging
import math
import resource
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import uvloop

from tpu_serve.errors import TpuServeError
from tpu_serve.ports import address, listen
from tpu_serve.serving.config import ServerConfig
from tpu_serve.serving.grpc.server import GrpcServer
from tpu_serve.serving.http.server import HttpServer
from tpu_serve.serving.security import read_tls
from tpu_serve.serving.service import Service, Status

if TYPE_CHECKING:
    from tpu_serve.engine.engine import Engine

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.1
FAILED_SECONDS = 5  # A failed server still answers for this long, so that probes and clients learn why.
GRACE_SECONDS = 2  # the time allowed at shutdown for the last bytes to be sent


def serve(model: str, config: ServerConfig, make_engine: Callable[[], "Engine"]) -> Service:
    """Runs the server until it stops. The returned service's `failure` says whether the engine failed."""
    return uvloop.run(_Lifecycle(config).run(model, make_engine))


def _raise_open_file_limit() -> None:
    """Raises the limit on open files, because the usual 1024 allows fewer connections than the queue holds."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports a hard limit that it does not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class _Lifecycle:
    service: Service

    def __init__(self, config: ServerConfig) -> None:
        self.config, self.exit_at, self.signalled = config, math.inf, False

    async def run(self, model: str, make_engine: Callable[[], "Engine"]) -> Service:
        config, tls = self.config, read_tls(self.config)
        _raise_open_file_limit()
        listener = listen(config.host, config.port, "--host or --port")
        listen(config.host, config.grpc_port, "--host or --grpc-port").close()
        self.service = service = Service(model, config, make_engine)
        grpc_server, http_server = GrpcServer(service, tls), HttpServer(service, listener, GRACE_SECONDS)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        await grpc_server.set_health(False)
        await grpc_server.server.start()
        serving_http = asyncio.create_task(http_server.serve_forever())
        host, port = listener.getsockname()[:2]
        url = f"{'https' if tls else 'http'}://{address(host, port)}"
        logger.info("Listening on %s and, for gRPC, on %s.", url, address(host, grpc_server.port))
        if not (config.api_key or config.ssl_ca_certs or ipaddress.ip_address(host).is_loopback):
            logger.warning("Whoever can reach this machine can use the server; --api-key prevents that.")

        service.start_engine()
        await self._watch(grpc_server)
        service.fail_all()
        http_server.should_exit = True
        await asyncio.gather(serving_http, grpc_server.server.stop(GRACE_SECONDS))
        return service

    async def _watch(self, grpc_server: GrpcServer) -> None:
        """Checks timeouts, hosts and status changes until the server has drained or must exit."""
        service = self.service
        while time.monotonic() < self.exit_at and (service.jobs or service.status is not Status.DRAINING):
            with suppress(TimeoutError):
                await asyncio.wait_for(service.status_changed.wait(), TICK_SECONDS)
            service.check_timeouts()
            self._check_hosts()
            if service.status_changed.is_set():
                service.status_changed.clear()
                await grpc_server.set_health(service.status is Status.READY)
                self._on_status_change()

    def _on_status_change(self) -> None:
        failure = self.service.failure
        if self.service.status is Status.READY:
            logger.info("Ready.")
        elif isinstance(failure, TpuServeError):  # The command reports a refused model or a lost host itself.
            self.exit_at = 0
        elif failure:
            logger.error("The engine has failed, so the server will exit.", exc_info=failure)
            self.exit_at = min(self.exit_at, time.monotonic() + FAILED_SECONDS)

    def _check_hosts(self) -> None:
        """Fails the server if another host has failed, and drains it if another host wants to leave."""
        service, hosts = self.service, self.service.engine_thread.hosts
        if hosts and hosts.failure and not service.failure:
            service.on_failure(hosts.failure)
        elif hosts and hosts.shutdown_requested:
            self._drain()

    def _on_signal(self) -> None:
        if self.signalled or self.service.status is Status.FAILED:
            self.exit_at = 0
        else:
            self._drain()
        self.signalled = True

    def _drain(self) -> None:
        if self.service.status in (Status.DRAINING, Status.FAILED):
            return
        logger.info("Finishing %d open call(s). A second signal ends them.", len(self.service.jobs))
        self.service.set_status(Status.DRAINING)
        self.exit_at = time.monotonic() + self.config.shutdown_timeout

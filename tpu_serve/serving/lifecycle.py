"""A server's life: listen at once, become ready after warm-up, and drain on a signal or end on a failure."""

import asyncio
import ipaddress
import logging
import math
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
from tpu_serve.serving.service import Service, Status
from tpu_serve.serving.sockets import allow_many_connections, read_tls

if TYPE_CHECKING:
    from tpu_serve.engine.engine import Engine

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.1
FAILED_SECONDS = 5  # for which a failed server still answers, so that probes and callers learn why
GRACE_SECONDS = 2  # for the last bytes to leave


def serve(model: str, config: ServerConfig, make_engine: Callable[[], "Engine"]) -> Service:
    """Returns when the server has stopped. The service tells whether it failed."""
    return uvloop.run(_Life(config).run(model, make_engine))


class _Life:
    service: Service

    def __init__(self, config: ServerConfig) -> None:
        self.config, self.ends_at, self.signalled = config, math.inf, False

    async def run(self, model: str, make_engine: Callable[[], "Engine"]) -> Service:
        config, tls = self.config, read_tls(self.config)
        allow_many_connections()
        listener = listen(config.host, config.port, "--host or --port")
        listen(config.host, config.grpc_port, "--host or --grpc-port").close()
        self.service = service = Service(model, config, make_engine)
        rpcs, routes = GrpcServer(service, tls), HttpServer(service, listener, GRACE_SECONDS)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        await rpcs.set_health(False)
        await rpcs.server.start()
        serving_routes = asyncio.create_task(routes.serve_forever())
        host, port = listener.getsockname()[:2]
        url = f"{'https' if tls else 'http'}://{address(host, port)}"
        logger.info("Listening on %s and, for gRPC, on %s.", url, address(host, rpcs.port))
        if not (config.api_key or config.ssl_ca_certs or ipaddress.ip_address(host).is_loopback):
            logger.warning("Whoever can reach this machine can use the server; --api-key prevents that.")

        service.thread.start()
        await self._watch(rpcs)
        service.fail_all()
        routes.should_exit = True
        await asyncio.gather(serving_routes, rpcs.server.stop(GRACE_SECONDS))
        return service

    async def _watch(self, rpcs: GrpcServer) -> None:
        service = self.service
        while time.monotonic() < self.ends_at and (service.jobs or service.status is not Status.DRAINING):
            with suppress(TimeoutError):
                await asyncio.wait_for(service.status_changed.wait(), TICK_SECONDS)
            service.check_timeouts()
            self._check_hosts()
            if service.status_changed.is_set():
                service.status_changed.clear()
                await rpcs.set_health(service.status is Status.READY)
                self._announce()

    def _announce(self) -> None:
        failure = self.service.failure
        if self.service.status is Status.READY:
            logger.info("Ready.")
        elif isinstance(failure, TpuServeError):  # a refusal while loading or a lost host, which the command reports
            self.ends_at = 0
        elif failure:
            logger.error("The engine has failed, so the server will exit.", exc_info=failure)
            self.ends_at = min(self.ends_at, time.monotonic() + FAILED_SECONDS)

    def _check_hosts(self) -> None:
        service, hosts = self.service, self.service.thread.hosts
        if hosts and hosts.failure and not service.failure:
            service.on_failure(hosts.failure)
        elif hosts and hosts.leaving:
            self._drain()

    def _on_signal(self) -> None:
        if self.signalled or self.service.status is Status.FAILED:
            self.ends_at = 0
        else:
            self._drain()
        self.signalled = True

    def _drain(self) -> None:
        if self.service.status in (Status.DRAINING, Status.FAILED):
            return
        logger.info("Finishing %d open call(s). A second signal ends them.", len(self.service.jobs))
        self.service.set_status(Status.DRAINING)
        self.ends_at = time.monotonic() + self.config.shutdown_timeout

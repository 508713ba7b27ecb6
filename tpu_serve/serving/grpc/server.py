"""Runs all the gRPC services on one port, behind the API key."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import add_VllmEngineServicer_to_server

from tpu_serve.errors import ConfigError
from tpu_serve.ports import address
from tpu_serve.serving import limits
from tpu_serve.serving.grpc.inference import Inference
from tpu_serve.serving.grpc.rpc import authorization, parse, rpc
from tpu_serve.serving.grpc.vllm_engine import VllmEngine
from tpu_serve.serving.security import KEY_REQUIRED, ApiKeys, Tls
from tpu_serve.serving.service import Service
from tpu_serve.v1.inference_pb2_grpc import add_InferenceServicer_to_server

SERVICES = ("tpuserve.v1.Inference", "vllm.grpc.engine.VllmEngine")
VLLM_HEALTH = "/vllm.grpc.engine.VllmEngine/HealthCheck"  # llm-d uses this path as the service name in health checks.

OPTIONS = {
    "grpc.so_reuseport": 0,  # Otherwise a second server on the port would silently take half the calls.
    "grpc.max_send_message_length": -1,
    # Clients ping through long quiet calls, and would be cut off with too_many_pings.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_ping_strikes": 0,
    # The server's pings detect the peers that vanished without closing.
    "grpc.keepalive_time_ms": 60_000,
}


class GrpcServer:
    """Binds the gRPC port and registers the services. The caller starts and stops `server`."""

    def __init__(self, service: Service, tls: Tls | None) -> None:
        config, self._health = service.config, health.aio.HealthServicer()
        options = OPTIONS | {"grpc.max_receive_message_length": config.max_request_bytes}
        self.server = grpc.aio.server(interceptors=[_Guard(service.keys)], options=list(options.items()))
        add_InferenceServicer_to_server(Inference(service), self.server)
        add_VllmEngineServicer_to_server(VllmEngine(service), self.server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        reflection.enable_server_reflection((*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME), self.server)
        where = address(config.host, config.grpc_port)
        try:
            if tls:
                credentials = grpc.ssl_server_credentials(
                    [(tls.key, tls.chain)], tls.authorities, bool(tls.authorities)
                )
                self.port = self.server.add_secure_port(where, credentials)
            else:
                self.port = self.server.add_insecure_port(where)
        except RuntimeError:
            raise ConfigError(f"gRPC cannot listen on {where}; change --grpc-port") from None

    async def set_health(self, ready: bool) -> None:
        status = health_pb2.HealthCheckResponse.SERVING if ready else health_pb2.HealthCheckResponse.NOT_SERVING
        for name in ("", *SERVICES, VLLM_HEALTH):
            await self._health.set(name, status)


class _Guard(grpc.aio.ServerInterceptor):
    """Requires the API key on every RPC except health checks."""

    def __init__(self, keys: ApiKeys) -> None:
        self._keys = keys

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        unguarded = details.method == VLLM_HEALTH or details.method.startswith(f"/{health.SERVICE_NAME}/")
        if unguarded or self._keys.identify(authorization(details.invocation_metadata)) is not None:
            return _with_checked_parsing(await continuation(details))
        return grpc.stream_stream_rpc_method_handler(_refuse)  # This handler suits any kind of RPC, and reads nothing.


def _with_checked_parsing(handler: Any) -> Any:
    """Returns a handler that receives the request as bytes and parses it within the limits.

    By default gRPC parses a message of any size on the event loop, and logs a traceback for each invalid one.
    """
    method = handler and (handler.unary_unary or handler.unary_stream)
    if not inspect.iscoroutinefunction(method):
        return handler

    async def parsing(data: bytes, context: grpc.aio.ServicerContext) -> Any:
        return await method(
            await _parse_control_message(type(handler.request_deserializer(b"")), data, context), context
        )

    make = grpc.unary_stream_rpc_method_handler if handler.response_streaming else grpc.unary_unary_rpc_method_handler
    return make(method if hasattr(method, "takes_bytes") else parsing, response_serializer=handler.response_serializer)


@rpc
async def _parse_control_message(message_type: Any, data: bytes, _: grpc.aio.ServicerContext) -> Any:
    limits.check("the number of bytes in the message", len(data), limits.CONTROL_MESSAGE_BYTES)
    return parse(message_type, data)


async def _refuse(_: Any, context: grpc.aio.ServicerContext) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, KEY_REQUIRED)

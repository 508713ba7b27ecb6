"""Decorators and helpers for RPC methods: they open a job, parse the request and turn errors into status codes."""

import functools
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from http import HTTPStatus
from typing import Any

from google.protobuf.message import DecodeError
from grpc import StatusCode
from grpc.aio import BaseError, ServicerContext

from tpu_serve.errors import RequestError
from tpu_serve.serving.call import as_call_error
from tpu_serve.serving.grpc.wire import check_counts
from tpu_serve.serving.job import SMALL_WORK_BYTES

CODES = {
    HTTPStatus.BAD_REQUEST: StatusCode.INVALID_ARGUMENT,
    HTTPStatus.NOT_FOUND: StatusCode.NOT_FOUND,
    HTTPStatus.REQUEST_TIMEOUT: StatusCode.DEADLINE_EXCEEDED,
    HTTPStatus.CONFLICT: StatusCode.ABORTED,
    HTTPStatus.TOO_MANY_REQUESTS: StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.INTERNAL_SERVER_ERROR: StatusCode.INTERNAL,
    HTTPStatus.SERVICE_UNAVAILABLE: StatusCode.UNAVAILABLE,
}

Method = Callable[..., Awaitable[Any]]


def rpc(method: Method) -> Method:
    """Decorates an RPC method so that its exceptions become gRPC status codes.

    A streaming method must use `context.write` rather than yield, so that a cancellation unwinds it at once.
    """

    @functools.wraps(method)
    async def with_status(self: Any, request: Any, context: ServicerContext) -> Any:
        try:
            return await method(self, request, context)
        except BaseError:  # The method wrote to a client that has disconnected.
            return None
        except Exception as error:  # noqa: BLE001  (every failure gets a status code)
            code, message = _status_of(error)
        await context.abort(code, message)

    return with_status


def job_rpc(request_type: Any) -> Callable[[Method], Method]:
    """Decorates an RPC method that takes a place in the queue. The method gets the job as an extra argument.

    The wrapper receives the message as bytes, so that it is parsed only after admission.
    """

    def decorate(method: Method) -> Method:
        @rpc
        async def with_job(self: Any, data: bytes, context: ServicerContext) -> Any:
            with ExitStack() as until_sent:
                job = until_sent.enter_context(self.service.open_job(authorization(context.invocation_metadata())))
                self.service.admission.add_bytes(job, len(data))
                await self.service.admit(job)
                is_small = len(data) <= SMALL_WORK_BYTES
                request = parse(request_type, data) if is_small else await job.run(_parse_large, request_type, data)
                if (reply := await method(self, request, context, job)) is not None:
                    # gRPC sends a unary reply after this returns, so the job stays open until the RPC is done.
                    job.end_preparing()
                    closing = until_sent.pop_all()
                    context.add_done_callback(lambda _: closing.close())
                return reply

        with_job.takes_bytes = True  # type: ignore[attr-defined]
        return with_job

    return decorate


def parse(message_type: Any, data: bytes) -> Any:
    try:
        return message_type.FromString(data)
    except DecodeError as error:
        raise RequestError(str(error)) from None


def _parse_large(message_type: Any, data: bytes) -> Any:
    check_counts(data, message_type.DESCRIPTOR)
    return parse(message_type, data)


def _status_of(error: Exception) -> tuple[StatusCode, str]:
    failure = as_call_error(error)
    return CODES[failure.status], str(failure)


def authorization(metadata: Any) -> str:
    return dict(metadata).get("authorization", "")


def present_fields(message: Any) -> dict[str, Any]:
    """Returns the fields that are set in a message, with protobuf's containers converted to lists and dicts."""
    fields = {}
    for field, value in message.ListFields():
        is_map = field.message_type and field.message_type.GetOptions().map_entry
        fields[field.name] = dict(value) if is_map else list(value) if field.is_repeated else value
    return fields

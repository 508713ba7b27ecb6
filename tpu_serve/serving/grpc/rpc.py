"""What every RPC needs: a job, its request as plain values, and its errors as status codes."""

import functools
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from grpc import StatusCode
from grpc.aio import BaseError, ServicerContext

from tpu_serve.serving.errors import as_call_error
from tpu_serve.serving.job import Job
from tpu_serve.serving.service import Service

CODES = {
    HTTPStatus.BAD_REQUEST: StatusCode.INVALID_ARGUMENT,
    HTTPStatus.NOT_FOUND: StatusCode.NOT_FOUND,
    HTTPStatus.REQUEST_TIMEOUT: StatusCode.DEADLINE_EXCEEDED,
    HTTPStatus.CONFLICT: StatusCode.ABORTED,
    HTTPStatus.TOO_MANY_REQUESTS: StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.INTERNAL_SERVER_ERROR: StatusCode.INTERNAL,
    HTTPStatus.SERVICE_UNAVAILABLE: StatusCode.UNAVAILABLE,
}

Method = Callable[[Any, Any, ServicerContext], Awaitable[Any]]


def rpc(method: Method) -> Method:
    """Streams use `context.write` rather than yield, so that a cancellation unwinds them at once."""

    @functools.wraps(method)
    async def with_status(self: Any, request: Any, context: ServicerContext) -> Any:
        try:
            return await method(self, request, context)
        except BaseError:  # a write to a client that has gone
            return None
        except Exception as error:  # noqa: BLE001  (every failure gets its code)
            failure = as_call_error(error)
        await context.abort(CODES[failure.status], str(failure))

    return with_status


@contextmanager
def open_job(service: Service, request_bytes: int, context: ServicerContext) -> Iterator[Job]:
    with service.open(authorization(context.invocation_metadata())) as job:
        service.receive(job, request_bytes, is_last=True)
        yield job


def authorization(metadata: Any) -> str:
    return dict(metadata).get("authorization", "")


def given(message: Any) -> dict[str, Any]:
    """The fields that are set, with lists and dicts for gRPC's own containers."""
    fields = {}
    for field, value in message.ListFields():
        is_map = field.message_type and field.message_type.GetOptions().map_entry
        fields[field.name] = dict(value) if is_map else list(value) if field.is_repeated else value
    return fields

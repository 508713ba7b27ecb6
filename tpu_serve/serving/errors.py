"""Why a call ends without its answer. Statuses are HTTP's; the gRPC side translates them."""

import logging
from http import HTTPStatus

from tpu_serve.errors import RequestError, TpuServeError

logger = logging.getLogger(__name__)

LONGEST_MESSAGE = 600  # it may quote the request, and gRPC sends it in a header


class CallError(TpuServeError):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message[:LONGEST_MESSAGE].encode(errors="replace").decode())
        self.status = status


def as_call_error(error: Exception) -> CallError:
    if isinstance(error, CallError):
        return error
    if isinstance(error, RequestError):
        return CallError(HTTPStatus.BAD_REQUEST, str(error))
    if isinstance(error, TpuServeError):
        return CallError(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))
    logger.error("A call failed on a bug of ours.", exc_info=error)
    return CallError(HTTPStatus.INTERNAL_SERVER_ERROR, "the server failed on a bug of its own; its log has the details")

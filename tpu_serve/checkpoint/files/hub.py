"""Calls to the Hugging Face hub. A passing failure is retried, and a lasting one gets a message that names its cure."""

import logging
import socket
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from huggingface_hub import get_token
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    SafetensorsParsingError,
    XetDownloadError,
)
from huggingface_hub.utils import httpx  # whichever HTTP library the hub's client uses

from tpu_serve.errors import CheckpointError

logger = logging.getLogger(__name__)

PAUSES = (1, 2, 4, 8, 16)  # seconds before each retry
RETRIES_IF_UNREACHABLE = 2  # a mistyped folder, on a machine without a network, must still be refused in seconds
LONGEST_PAUSE = 60  # however long the hub asks for
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# hf_xet, which fetches most weights, reports a failure of its storage as a bare RuntimeError.
TRANSFER_ERRORS = (httpx.HTTPError, ConnectionError, TimeoutError, XetDownloadError, RuntimeError)

Result = TypeVar("Result")


def call_hub(call: Callable[[], Result], problem: str) -> Result:
    """`problem` begins the message of a failure."""
    retries = 0
    while True:
        try:
            return call()
        except HFValidationError:
            raise CheckpointError(f"{problem}, nor is that the name of a model on the hub") from None
        except (OSError, SafetensorsParsingError, *TRANSFER_ERRORS) as error:
            # A cache miss is what the hub's client reports of any request that failed.
            cause = (isinstance(error, LocalEntryNotFoundError) and error.__cause__) or error
            reason = " ".join(str(cause).split("\n")[:3]).strip().rstrip(".") or type(cause).__name__
            if (pause := _pause(cause, retries)) is None:
                tries = f" {retries + 1} times" if retries else ""
                raise CheckpointError(f"{problem}, and the download failed{tries}: {reason}{_cure(cause)}") from None
            logger.warning("A request to the hub failed, and is retried in %s s: %s.", pause, reason)
        time.sleep(pause)
        retries += 1


def _pause(error: BaseException, retries: int) -> float | None:
    """How long to wait before the next try, or None if there is to be none."""
    unreachable = any(isinstance(each, socket.gaierror | ConnectionRefusedError) for each in _chain(error))
    sent = isinstance(error, TRANSFER_ERRORS) and not isinstance(error, OfflineModeIsEnabled)
    if not sent or retries >= (RETRIES_IF_UNREACHABLE if unreachable else len(PAUSES)):
        return None
    if (response := getattr(error, "response", None)) is None:  # the connection or the transfer failed
        return PAUSES[retries]
    if response.status_code not in PASSING_STATUSES:
        return None
    asked = response.headers.get("Retry-After", "")
    return max(PAUSES[retries], min(float(asked), LONGEST_PAUSE) if asked.isdecimal() else 0)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _cure(error: BaseException) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if not (isinstance(error, RepositoryNotFoundError) or status in (401, 403)):
        return ""
    token = "set HF_TOKEN to the token of an account that has access" + (
        "; the token that is in use has none" if get_token() else ""
    )
    if isinstance(error, GatedRepoError):
        return f". The model is gated: accept its terms on the hub, and {token}"
    return f". If the model is private or gated, {token}"

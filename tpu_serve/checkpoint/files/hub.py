"""Calls the Hugging Face hub, retrying transient failures and explaining how to fix permanent ones."""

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

RETRY_DELAYS = (1, 2, 4, 8, 16)  # seconds before each retry
RETRIES_IF_UNREACHABLE = 2  # a mistyped folder, on a machine without a network, must still be refused in seconds
MAX_RETRY_DELAY = 60  # seconds, even if Retry-After asks for more
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
# hf_xet, which fetches most weights, reports a failure of its storage as a bare RuntimeError.
TRANSFER_ERRORS = (httpx.HTTPError, ConnectionError, TimeoutError, XetDownloadError, RuntimeError)

Result = TypeVar("Result")


def call_hub(call: Callable[[], Result], problem: str) -> Result:
    """Returns the result of `call`, with retries. If it fails, the error's message starts with `problem`."""
    retries = 0
    while True:
        try:
            return call()
        except HFValidationError:
            raise CheckpointError(f"{problem}, nor is that the name of a model on the hub") from None
        except (OSError, SafetensorsParsingError, *TRANSFER_ERRORS) as error:
            # The hub's client reports any failed request as a cache miss, with the real error as its cause.
            cause = (isinstance(error, LocalEntryNotFoundError) and error.__cause__) or error
            reason = " ".join(str(cause).split("\n")[:3]).strip().rstrip(".") or type(cause).__name__
            if (delay := _retry_delay(cause, retries)) is None:
                tries = f" {retries + 1} times" if retries else ""
                raise CheckpointError(
                    f"{problem}, and the download failed{tries}: {reason}{_access_advice(cause)}"
                ) from None
            logger.warning("A request to the hub failed, and is retried in %s s: %s.", delay, reason)
        time.sleep(delay)
        retries += 1


def _retry_delay(error: BaseException, retries: int) -> float | None:
    """Returns the seconds to wait before the next attempt, or None to give up."""
    unreachable = any(isinstance(each, socket.gaierror | ConnectionRefusedError) for each in _causes(error))
    sent = isinstance(error, TRANSFER_ERRORS) and not isinstance(error, OfflineModeIsEnabled)
    if not sent or retries >= (RETRIES_IF_UNREACHABLE if unreachable else len(RETRY_DELAYS)):
        return None
    if (response := getattr(error, "response", None)) is None:  # the connection or the transfer failed
        return RETRY_DELAYS[retries]
    if response.status_code not in TRANSIENT_STATUSES:
        return None
    retry_after = response.headers.get("Retry-After", "")
    return max(RETRY_DELAYS[retries], min(float(retry_after), MAX_RETRY_DELAY) if retry_after.isdecimal() else 0)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _access_advice(error: BaseException) -> str:
    """Returns advice on HF_TOKEN if the hub denied access, and otherwise an empty string."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if not (isinstance(error, RepositoryNotFoundError) or status in (401, 403)):
        return ""
    token = "set HF_TOKEN to the token of an account that has access" + (
        "; the token that is in use has none" if get_token() else ""
    )
    if isinstance(error, GatedRepoError):
        return f". The model is gated: accept its terms on the hub, and {token}"
    return f". If the model is private or gated, {token}"

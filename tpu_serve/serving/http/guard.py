"""Refuses callers without a key, and web pages that the operator has not allowed."""

import ipaddress
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from tpu_serve.serving import auth
from tpu_serve.serving.config import ServerConfig
from tpu_serve.serving.errors import CallError

KEYLESS_PATHS = ("/health", "/live", "/metrics")


class Guard:
    def __init__(self, config: ServerConfig, keys: auth.Keys, is_loopback: bool) -> None:
        self._keys, self._origins, self._is_loopback = keys, set(config.allowed_origins), is_loopback
        self._own_names = {"localhost", config.host.lower(), *map(_host_name, self._origins)}
        # A page that has pointed its own name at this server has no key, and its browser would refuse our certificate.
        self._checks_host = not (config.api_key or config.ssl_certfile or "*" in self._origins)

    def objection(self, method: str, path: str, headers: Headers) -> CallError | None:
        if self._checks_host and self._may_be_rebound(headers):
            return CallError(
                HTTPStatus.FORBIDDEN,
                f"without --api-key, this server does not answer to the name {headers['host']!r}, which a web page "
                "may have pointed at it; set a key, or list the name's URL in --allowed-origins",
            )
        if path in KEYLESS_PATHS:
            return None
        if self._keys.identify(headers.get("authorization", "")) is None:
            return CallError(HTTPStatus.UNAUTHORIZED, auth.REFUSAL)
        # A browser asks before it lets a page post JSON, but not before it posts text.
        is_foreign = "origin" in headers and not {"*", headers["origin"]} & self._origins
        if method == "POST" and is_foreign and not headers.get("content-type", "").startswith("application/json"):
            return CallError(HTTPStatus.FORBIDDEN, "this page's origin is not among --allowed-origins")
        return None

    def _may_be_rebound(self, headers: Headers) -> bool:
        """Whether the request names this server as a page would after DNS rebinding.

        A name without a dot, or any name off loopback, may well be ours, so those count only when a page has sent them.
        """
        name = _host_name(f"//{headers.get('host', 'localhost')}")
        if name in self._own_names or name.endswith(".localhost") or _is_address(name):
            return False
        return (self._is_loopback and "." in name) or _host_name(headers.get("origin", "")) in (name, "null")


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or url
    except ValueError:
        return url


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True

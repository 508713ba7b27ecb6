"""Refuses clients without an API key, and web pages that the operator has not allowed."""

import ipaddress
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tpu_serve.serving.call import CallError
from tpu_serve.serving.config import ServerConfig
from tpu_serve.serving.http.replies import error_response
from tpu_serve.serving.security import KEY_REQUIRED, ApiKeys

KEYLESS_PATHS = ("/health", "/live", "/metrics")


class Guard:
    """ASGI middleware that checks every request before the router sees it, so that no route can be left out."""

    def __init__(self, app: ASGIApp, config: ServerConfig, keys: ApiKeys, is_loopback: bool) -> None:
        self._app = app
        self._keys, self._origins, self._is_loopback = keys, set(config.allowed_origins), is_loopback
        self._allowed_hosts = {"localhost", config.host.lower(), *map(_host_name, self._origins)}
        # A key or TLS already defeats DNS rebinding: the page has no key, and its browser refuses the certificate.
        self._checks_host = not (config.api_key or config.ssl_certfile or "*" in self._origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(scope["method"], scope["path"], Headers(scope=scope))
        await (error_response(error) if error else self._app)(scope, receive, send)

    def _refusal(self, method: str, path: str, headers: Headers) -> CallError | None:
        """Returns the error with which to refuse a request, or None to let it through."""
        if self._checks_host and self._may_be_rebound(headers):
            return CallError(
                HTTPStatus.FORBIDDEN,
                f"without --api-key, this server does not answer to the name {headers['host']!r}, which a web page "
                "may have pointed at it; set a key, or list the name's URL in --allowed-origins",
            )
        if path in KEYLESS_PATHS:
            return None
        if self._keys.identify(headers.get("authorization", "")) is None:
            return CallError(HTTPStatus.UNAUTHORIZED, KEY_REQUIRED)
        # A browser sends a CORS preflight before a page posts JSON, but not before it posts plain text.
        is_foreign = "origin" in headers and not {"*", headers["origin"]} & self._origins
        if method == "POST" and is_foreign and not headers.get("content-type", "").startswith("application/json"):
            return CallError(HTTPStatus.FORBIDDEN, "this page's origin is not among --allowed-origins")
        return None

    def _may_be_rebound(self, headers: Headers) -> bool:
        """Returns whether the Host header looks like that of a web page after DNS rebinding.

        A name without a dot may really be this machine's, and so may any name if the server is not on loopback. Such
        names are suspect only if the Origin header shows that a page sent them.
        """
        name = _host_name(f"//{headers.get('host', 'localhost')}")
        if name in self._allowed_hosts or name.endswith(".localhost") or _is_address(name):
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

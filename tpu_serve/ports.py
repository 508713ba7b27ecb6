"""Opens listening sockets, for the API servers and for the leader of a group of hosts."""

import os
import socket

from tpu_serve.errors import ConfigError


def address(host: str, port: int) -> str:
    """Returns HOST:PORT, with an IPv6 host in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, settings: str) -> socket.socket:
    """Returns a listening socket, or raises a `ConfigError` that tells the user to change `settings`."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::", backlog=2048)
    except (OSError, TypeError, ValueError) as error:
        reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno and error.errno > 0 else error
        raise ConfigError(f"cannot listen on {address(host, port)} ({reason}); change {settings}") from None

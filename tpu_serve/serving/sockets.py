"""Certificates and the limit on connections. Faults show here, plainly, before a protocol's library meets them."""

import resource
import ssl
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from tpu_serve.errors import ConfigError
from tpu_serve.serving.config import ServerConfig


class Tls(NamedTuple):
    chain: bytes
    key: bytes
    authorities: bytes | None  # of clients


def allow_many_connections() -> None:
    """The usual soft limit of 1024 files is less than the queue holds."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports a hard limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def read_tls(config: ServerConfig) -> Tls | None:
    if config.ssl_certfile is None:
        return None
    names = (config.ssl_certfile, config.ssl_keyfile or config.ssl_certfile)
    try:
        chain, key = (Path(name).read_bytes() for name in names)
        authorities = None if config.ssl_ca_certs is None else Path(config.ssl_ca_certs).read_bytes()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*names, password=_refuse_password)
        if authorities is not None:
            context.load_verify_locations(config.ssl_ca_certs)
    except ssl.SSLError as error:
        raise ConfigError(f"the --ssl files are not PEM certificates with their key: {error.strerror}") from None
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from None
    return Tls(chain, key, authorities)


def _refuse_password() -> NoReturn:
    raise ConfigError("the key in --ssl-keyfile is encrypted, which gRPC cannot use; decrypt it with `openssl pkey`")

"""API keys and TLS certificates, for both protocols."""

import hashlib
import hmac
import ssl
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, NoReturn

from tpu_serve.errors import ConfigError
from tpu_serve.serving.config import ServerConfig

KEY_REQUIRED = "this server needs an API key; send the header 'authorization: Bearer KEY'"


class ApiKeys:
    """The bearer tokens that the server accepts. With none, every client is accepted."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def identify(self, authorization: str) -> int | None:
        """Returns the index of the key in an Authorization header, or None if the client must be refused.

        It compares digests, and always all of them, so that its timing reveals neither a key's length nor its prefix.
        """
        if not self._digests:
            return 0
        scheme, _, token = authorization.partition(" ")
        presented = _digest(token.strip())
        matches = [hmac.compare_digest(presented, digest) for digest in self._digests]
        return matches.index(True) if scheme.lower() == "bearer" and any(matches) else None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


class Tls(NamedTuple):
    """The contents of the --ssl files, in PEM."""

    chain: bytes
    key: bytes
    authorities: bytes | None  # the authorities that sign client certificates


def read_tls(config: ServerConfig) -> Tls | None:
    """Reads and checks the --ssl files, so that a mistake gets a plain message before uvicorn or gRPC meets it."""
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

"""Bearer tokens, for both protocols."""

import hashlib
import hmac
from collections.abc import Iterable

REFUSAL = "this server needs an API key; send the header 'authorization: Bearer KEY'"


class Keys:
    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def admit(self, authorization: str) -> bool:
        """Digests are compared, and all of them, so that the time taken tells neither a key's length nor its start."""
        scheme, _, token = authorization.partition(" ")
        given = _digest(token.strip())
        matches = sum(hmac.compare_digest(given, digest) for digest in self._digests)
        return not self._digests or (scheme.lower() == "bearer" and matches > 0)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()

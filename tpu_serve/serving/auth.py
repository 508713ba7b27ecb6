"""Bearer tokens, for both protocols."""

import hashlib
import hmac
from collections.abc import Iterable

REFUSAL = "this server needs an API key; send the header 'authorization: Bearer KEY'"


class Keys:
    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def identify(self, authorization: str) -> int | None:
        """The index of the key that the header holds, or None if the caller must be refused.

        Digests are compared, and all of them, so that the time taken tells neither a key's length nor its start.
        """
        if not self._digests:
            return 0
        scheme, _, token = authorization.partition(" ")
        given = _digest(token.strip())
        matches = [hmac.compare_digest(given, digest) for digest in self._digests]
        return matches.index(True) if scheme.lower() == "bearer" and any(matches) else None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()

"""Who holds each page of the KV cache, and which pages can be found again by their content."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence


def first_key(salt: bytes) -> bytes:
    """What comes before the first page. Its hash is another than the pages', so no salt can pose as a prefix."""
    return hashlib.blake2s(salt).digest()


def page_key(previous: bytes, tokens: Sequence[int], marks: bytes) -> bytes:
    """Stands for a page's tokens and all before them. It is cryptographic, so no prompt can pose as another."""
    return hashlib.sha256(previous + array("i", tokens).tobytes() + marks).digest()


class PagePool:
    def __init__(self, pages: int) -> None:
        self.holders = [0] * pages
        self.free: OrderedDict[int, None] = OrderedDict.fromkeys(range(pages))  # next to be reused first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    def find(self, keys: Sequence[bytes]) -> list[int]:
        """The pages of the longest prefix that is cached."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def shortfall(self, cached: Sequence[int], fresh: int) -> int:
        """How many more pages would have to be free for `acquire`."""
        return fresh + sum(page in self.free for page in cached) - len(self.free)

    def acquire(self, cached: Sequence[int], fresh: int) -> list[int] | None:
        """Holds the cached pages and as many fresh ones, or nothing if too few are free."""
        if self.shortfall(cached, fresh) > 0:
            return None
        for page in cached:
            self.free.pop(page, None)
        pages = [*cached, *(self._evict() for _ in range(fresh))]
        for page in pages:
            self.holders[page] += 1
        return pages

    def publish(self, page: int, key: bytes) -> None:
        """It takes the place of a twin that no one holds, which would be evicted before the pages that follow it."""
        if (twin := self._page_of.get(key)) is not None:
            if self.holders[twin]:
                return
            del self._key_of[twin]
            self.free.move_to_end(twin, last=False)
        self._page_of[key], self._key_of[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix outlives its continuation
            self.holders[page] -= 1
            if not self.holders[page]:
                self.free[page] = None
                self.free.move_to_end(page, last=page in self._key_of)

    def _evict(self) -> int:
        page, _ = self.free.popitem(last=False)
        if page in self._key_of:
            del self._page_of[self._key_of.pop(page)]
        return page

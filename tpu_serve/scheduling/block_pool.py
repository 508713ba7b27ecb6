"""A pool of reference-counted KV cache blocks, and the hashes under which the prefix cache finds them."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile


def root_hash(salt: bytes) -> bytes:
    """Returns the parent hash of a sequence's first block.

    It uses a different hash function from `hash_block`, so that no salt can collide with a prefix of tokens.
    """
    return hashlib.blake2s(salt).digest()


def hash_block(parent: bytes, tokens: Sequence[int], extra_keys: bytes) -> bytes:
    """Returns the hash that identifies a block's tokens and, through `parent`, all the tokens before them.

    The hash is cryptographic, so that nobody can craft a prompt that collides with someone else's.
    """
    return hashlib.sha256(parent + array("i", tokens).tobytes() + extra_keys).digest()


class BlockPool:
    """Hands out blocks by number. A free block stays in the prefix cache until it is handed out again."""

    def __init__(self, num_blocks: int) -> None:
        self.ref_counts = [0] * num_blocks
        self.free_blocks: OrderedDict[int, None] = OrderedDict.fromkeys(range(num_blocks))  # in eviction order
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    def count_cached(self, hashes: Iterable[bytes]) -> int:
        """Returns how many of the hashes are in the prefix cache, counting up to the first miss."""
        return len(list(takewhile(self._block_of.__contains__, hashes)))

    def lookup(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the block of each hash. All of them must be in the prefix cache."""
        return [self._block_of[block_hash] for block_hash in hashes]

    def count_unreferenced(self, hashes: Iterable[bytes]) -> int:
        """Returns how many of these cached hashes belong to free blocks."""
        ref_counts, block_of = self.ref_counts, self._block_of
        return len([block_hash for block_hash in hashes if not ref_counts[block_of[block_hash]]])

    def touch(self, blocks: Iterable[int]) -> None:
        """Adds a reference to each of these cached blocks, which protects them from eviction."""
        for block in blocks:
            self.free_blocks.pop(block, None)
            self.ref_counts[block] += 1

    def allocate(self, count: int) -> "array[int]":
        """Takes the next free blocks, evicts them from the prefix cache, and returns them with one reference each."""
        blocks = array("i")
        for _ in range(count):
            block, _ = self.free_blocks.popitem(last=False)
            if block in self._hash_of:
                del self._block_of[self._hash_of.pop(block)]
            self.ref_counts[block] = 1
            blocks.append(block)
        return blocks

    def cache(self, block: int, block_hash: bytes) -> None:
        """Enters a full block in the prefix cache.

        If another block has the same hash and is in use, that one stays. If it is free, the new block replaces it,
        because the old one would be evicted before the blocks that follow the new one, and leave them unreachable.
        """
        if (duplicate := self._block_of.get(block_hash)) is not None:
            if self.ref_counts[duplicate]:
                return
            del self._hash_of[duplicate]
            self.free_blocks.move_to_end(duplicate, last=False)
        self._block_of[block_hash], self._hash_of[block] = block, block_hash

    def free(self, blocks: Sequence[int]) -> None:
        """Drops a reference to each block. Uncached blocks are reused first, then the least recently used ones."""
        for block in reversed(blocks):  # so that the end of a prefix is evicted before its start
            self.ref_counts[block] -= 1
            if not self.ref_counts[block]:
                self.free_blocks[block] = None
                self.free_blocks.move_to_end(block, last=block in self._hash_of)

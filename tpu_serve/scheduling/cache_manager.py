"""Cache managers, which decide where in one kind of cache each sequence's state is stored.

Each kind of cache has its own manager, its own blocks and its own block table. All kinds share one block size and one
chain of block hashes. The block tables live on the devices, with a row for each slot, so a manager reports only the
entries that change.
"""

from array import array
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple, Protocol

from tpu_serve.scheduling.block_pool import BlockPool
from tpu_serve.scheduling.sequence import Sequence


class TableUpdate(NamedTuple):
    """A write to a block table: `block_table[slot, first : first + len(blocks)] = blocks`."""

    slot: int
    first: int
    blocks: "array[int]"


class CacheManager(Protocol):
    """What the scheduler needs from one kind of cache.

    The scheduler asks every manager whether there is room before it lets any of them allocate. So `admit` and
    `allocate` never fail, and a sequence gets its blocks from all managers or from none.

    The devices run steps in order, so a block may be handed out again as soon as only earlier steps use it.
    """

    @property
    def num_blocks(self) -> int: ...

    @property
    def num_free_blocks(self) -> int:
        """How many blocks are neither in use nor reserved. Other threads read it."""

    def reusable_prefixes(self, hashes: list[bytes]) -> Collection[int]:
        """Returns each length, in blocks, at which a sequence with these block hashes could resume from the cache.

        The scheduler takes the longest that all managers offer, or else 0. The lengths need not be consecutive: a
        sliding window needs only the blocks just before that point, and a recurrent layer needs a snapshot there.
        """

    def blocks_to_admit(self, sequence: Sequence, cached_blocks: int) -> int:
        """Returns how many free blocks `admit` would use up."""

    def preemptions_to_admit(self, sequence: Sequence, cached_blocks: int, victims: Iterable[Sequence]) -> int | None:
        """Returns how many of `victims`, in order, must be freed for `admit` to have room. None if all are too few."""

    def admit(self, sequence: Sequence, cached_blocks: int) -> None:
        """Starts a sequence that has just been given its slot, reusing a cached prefix of `cached_blocks` blocks.

        It must allocate or reserve enough for all the tokens that the sequence has, because the scheduler allocates a
        prefill's chunks without asking for `capacity`.
        """

    def capacity(self, sequence: Sequence) -> int:
        """Returns the largest `end` that `allocate` has room for."""

    def allocate(self, sequence: Sequence, start: int, end: int) -> None:
        """Provides the blocks for a step to compute the positions from `start` up to `end`.

        Positions before `start` are not computed again, so blocks that only they attend to may be freed. This is called
        for each prefill chunk and each draft, but for a decode only if it is the first position of a block. It may be
        called again with the same `start`, when a chunk grows or a decode is postponed.
        """

    def cache_blocks(self, sequence: Sequence, first: int, hashes: list[bytes]) -> None:
        """Offers the sequence's full blocks, from index `first` on, to the prefix cache. An offer may be repeated.

        The step that fills them may be the one being scheduled. If a step cannot read its own writes to this cache,
        the manager must not reuse them until after `take_table_updates`.
        """

    def free(self, sequence: Sequence) -> None:
        """Releases all that a sequence holds, when it finishes or is preempted."""

    def blocks_of(self, sequence: Sequence) -> "array[int]":
        """Returns a running sequence's row of the block table. It is only appended to, and `free` leaves it intact."""

    def take_table_updates(self) -> list[TableUpdate]:
        """Returns the changes to the block table since the last call, naming no entry twice.

        It is called once for each step that is launched, when the step's chunks are final.
        """


class FullAttentionManager:
    """The `CacheManager` of layers that attend to every earlier token, so that a sequence keeps all its blocks."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks, self._block_size = num_blocks, block_size
        self.pool = BlockPool(num_blocks)
        self._blocks: dict[Sequence, array[int]] = {}
        self._first_unsent: dict[Sequence, int] = {}  # each row's first entry that the devices do not have yet

    @property
    def num_free_blocks(self) -> int:
        return len(self.pool.free_blocks)

    def reusable_prefixes(self, hashes: list[bytes]) -> range:
        return range(self.pool.count_cached(hashes) + 1)

    def blocks_to_admit(self, sequence: Sequence, cached_blocks: int) -> int:
        new_blocks = -(-len(sequence.tokens) // self._block_size) - cached_blocks
        if not cached_blocks:
            return new_blocks
        return new_blocks + self.pool.count_unreferenced(sequence.block_hashes[:cached_blocks])

    def preemptions_to_admit(self, sequence: Sequence, cached_blocks: int, victims: Iterable[Sequence]) -> int | None:
        missing = self.blocks_to_admit(sequence, cached_blocks) - self.num_free_blocks
        if missing <= 0:
            return 0
        reused, dropped_refs = set(self._prefix(sequence, cached_blocks)), Counter[int]()
        for count, victim in enumerate(victims, 1):
            blocks = self._blocks[victim]
            dropped_refs.update(blocks)
            missing -= sum(
                dropped_refs[block] == self.pool.ref_counts[block] for block in blocks if block not in reused
            )
            if missing <= 0:
                return count
        return None

    def admit(self, sequence: Sequence, cached_blocks: int) -> None:
        self._blocks[sequence], self._first_unsent[sequence] = array("i"), 0
        if cached_blocks:
            prefix = self._prefix(sequence, cached_blocks)
            self.pool.touch(prefix)
            self._blocks[sequence].fromlist(prefix)
        self.allocate(sequence, cached_blocks * self._block_size, len(sequence.tokens))

    def capacity(self, sequence: Sequence) -> int:
        return (len(self._blocks[sequence]) + len(self.pool.free_blocks)) * self._block_size

    def allocate(self, sequence: Sequence, start: int, end: int) -> None:
        blocks = self._blocks[sequence]
        if (missing := -(-end // self._block_size) - len(blocks)) > 0:
            self._first_unsent.setdefault(sequence, len(blocks))
            blocks += self.pool.allocate(missing)

    def cache_blocks(self, sequence: Sequence, first: int, hashes: list[bytes]) -> None:
        blocks = self._blocks[sequence]
        for index, block_hash in enumerate(hashes, first):
            self.pool.cache(blocks[index], block_hash)

    def free(self, sequence: Sequence) -> None:
        self.pool.free(self._blocks.pop(sequence))
        self._first_unsent.pop(sequence, None)  # the slot's next sequence may write the same entries

    def blocks_of(self, sequence: Sequence) -> "array[int]":
        return self._blocks[sequence]

    def take_table_updates(self) -> list[TableUpdate]:
        unsent, self._first_unsent = self._first_unsent, {}
        return [
            TableUpdate(sequence.slot or 0, first, self._blocks[sequence][first:]) for sequence, first in unsent.items()
        ]

    def _prefix(self, sequence: Sequence, cached_blocks: int) -> list[int]:
        return self.pool.lookup(sequence.block_hashes[:cached_blocks])

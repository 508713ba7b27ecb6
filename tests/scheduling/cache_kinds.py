"""Managers for two kinds of cache that no model uses yet, to show that they fit the scheduler as it is."""

from array import array
from itertools import accumulate

from tpu_serve.scheduling.block_pool import BlockPool
from tpu_serve.scheduling.cache_manager import TableUpdate

NO_BLOCK = -1


class SparseManager:
    """A manager whose sequences hold blocks for only some entries of their rows.

    It reserves the most blocks that a sequence will hold at once, and takes them from the pool as chunks are scheduled.
    A subclass defines `peak_blocks`, `entries_to_resume` and `is_stored`, all in units of blocks.
    """

    def __init__(self, num_blocks, block_size):
        self.num_blocks, self.block_size, self.pool = num_blocks, block_size, BlockPool(num_blocks)
        self.rows, self.held, self.reserved, self.sent = {}, {}, {}, {}  # `held` maps an entry's index to its block

    @property
    def num_free_blocks(self):
        return self.num_blocks - sum(self.reserved.values())

    def reusable_prefixes(self, hashes):
        cached = {index for index, block_hash in enumerate(hashes) if self.pool.count_cached([block_hash])}
        return {length for length in range(1, len(hashes) + 1) if cached.issuperset(self.entries_to_resume(length))}

    def blocks_to_admit(self, sequence, cached_blocks):
        return self.peak_blocks(-(-len(sequence.tokens) // self.block_size))

    def preemptions_to_admit(self, sequence, cached_blocks, victims):
        needed = self.blocks_to_admit(sequence, cached_blocks)
        free_after = accumulate((self.reserved[victim] for victim in victims), initial=self.num_free_blocks)
        return next((count for count, free in enumerate(free_after) if free >= needed), None)

    def admit(self, sequence, cached_blocks):
        entries = self.entries_to_resume(cached_blocks) if cached_blocks else ()
        blocks = self.pool.lookup(sequence.block_hashes[index] for index in entries)
        self.pool.touch(blocks)
        self.held[sequence] = held = dict(zip(entries, blocks, strict=True))
        self.rows[sequence] = array("i", [held.get(index, NO_BLOCK) for index in range(cached_blocks)])
        self.reserved[sequence], self.sent[sequence] = self.blocks_to_admit(sequence, cached_blocks), 0

    def capacity(self, sequence):
        length, available = len(self.rows[sequence]), self.reserved[sequence] + self.num_free_blocks
        while length * self.block_size < sequence.max_length and self.peak_blocks(length + 1) <= available:
            length += 1
        return length * self.block_size

    def allocate(self, sequence, start, end):
        row, held = self.rows[sequence], self.held[sequence]
        for index in range(len(row), -(-end // self.block_size)):
            if self.is_stored(index):
                (held[index],) = self.pool.allocate(1)
            row.append(held.get(index, NO_BLOCK))
        self.reserved[sequence] = max(self.reserved[sequence], self.peak_blocks(len(row)))
        assert len(held) <= self.reserved[sequence] and self.num_free_blocks >= 0

    def cache_blocks(self, sequence, first, hashes):
        for index, block_hash in enumerate(hashes, first):
            if index in self.held[sequence]:
                self.pool.cache(self.held[sequence][index], block_hash)

    def free(self, sequence):
        self.pool.free(list(self.held.pop(sequence).values()))
        del self.rows[sequence], self.reserved[sequence], self.sent[sequence]

    def blocks_of(self, sequence):
        return self.rows[sequence]

    def take_table_updates(self):
        sent, self.sent = self.sent, {sequence: len(row) for sequence, row in self.rows.items()}
        updates = (TableUpdate(seq.slot, sent[seq], row[sent[seq] :]) for seq, row in self.rows.items())
        return [update for update in updates if update.blocks]


class SlidingWindowManager(SparseManager):
    """For layers in which a token attends to the last `window` tokens, itself included. It frees older blocks."""

    def __init__(self, num_blocks, block_size, window, max_tokens):
        super().__init__(num_blocks, block_size)
        self.window, self.max_tokens = window, max_tokens

    def first_in_window(self, position):
        return max(0, position - self.window + 1) // self.block_size

    def peak_blocks(self, length):
        return min(length, -(-(self.window - 1 + self.max_tokens) // self.block_size) + 1)

    def entries_to_resume(self, length):
        return range(self.first_in_window(length * self.block_size), length)

    def is_stored(self, index):
        return True

    def allocate(self, sequence, start, end):
        held = self.held[sequence]
        self.pool.free([held.pop(index) for index in list(held) if index < self.first_in_window(start)])
        super().allocate(sequence, start, end)


class SnapshotManager(SparseManager):
    """For recurrent layers. At every `interval`-th block boundary, a block stores a snapshot of the state there."""

    def __init__(self, num_blocks, block_size, interval):
        super().__init__(num_blocks, block_size)
        self.interval, self.pending = interval, []

    def peak_blocks(self, length):
        return length // self.interval

    def entries_to_resume(self, length):
        return [length - 1]

    def is_stored(self, index):
        return (index + 1) % self.interval == 0

    def cache_blocks(self, sequence, first, hashes):
        """Holds the offer back until the step is launched, because a step cannot read the snapshots that it writes."""
        self.pending.append((sequence, first, hashes))

    def free(self, sequence):
        self.pending = [offer for offer in self.pending if offer[0] is not sequence]
        super().free(sequence)

    def take_table_updates(self):
        for offer in self.pending:
            super().cache_blocks(*offer)
        self.pending.clear()
        return super().take_table_updates()

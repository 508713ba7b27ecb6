"""Builds ragged batches and block tables for the tests of the KV cache's kernels."""

import numpy as np

from tpu_serve.operands.ragged import RaggedBatch

LAYERS, LAYER = 2, 1
STALE_BLOCK = 2**20  # lies outside every cache, so the interpreter raises if a kernel uses it


def random_batch(rng, sequences, *, entries, blocks, block_size, blocks_per_sequence):
    """Returns a batch of `entries` entries, and its block table. Both the slots and the blocks are shuffled.

    `sequences` has the number of cached tokens and of new tokens of each sequence in use.
    """
    unused = [0] * (entries - len(sequences))
    lengths = [cached + new for cached, new in sequences]
    slots, free_blocks = 1 + rng.permutation(entries)[: len(sequences)], iter(rng.permutation(blocks))
    block_table = np.full((1 + entries, 1, blocks_per_sequence), STALE_BLOCK, np.int32)
    for slot, length in zip(slots, lengths, strict=True):
        count = -(-length // block_size)
        block_table[slot, 0, :count] = [next(free_blocks) for _ in range(count)]
    query_offsets = np.cumsum([0, *(new for _, new in sequences), *unused])
    batch = RaggedBatch(*(np.array(each, np.int32) for each in (query_offsets, lengths + unused, [*slots, *unused])))
    return batch, block_table


def cache_rows(batch, block_table, sequence, positions, block_size):
    """Returns the index of the cache rows that hold some positions of a sequence."""
    return LAYER, block_table[batch.slots[sequence], 0, positions // block_size], positions % block_size

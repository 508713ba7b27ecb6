"""The TPU's kernel that writes the KV cache, under race detection."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from pallas_kernels.batches import LAYER, LAYERS, cache_rows, random_batch
from pallas_kernels.races import CHIP, both_dma_modes, interpreter, run_checked
from tpu_serve.pallas_kernels.tpu import kv_write

TOKENS, WIDTH, BLOCK_SIZE = 80, 256, 32
TABLE = dict(entries=6, blocks=12, block_size=BLOCK_SIZE, blocks_per_sequence=128)
# The cached tokens and the new tokens of each sequence.
BATCHES = [[], [(40, 1)], [(15, 1), (16, 1), (21, 45), (0, 17), (31, 2), (7, 3)]]


@both_dma_modes
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_it_writes_only_the_new_rows_without_races(monkeypatch, dtype, mode):
    """The last batch takes several waves, and the small VMEM splits the rows into two slices of lanes."""
    monkeypatch.setattr(kv_write, "WAVE_PATCHES", 3)
    chip = replace(CHIP, vmem_bytes=2**16)

    @jax.jit
    def write(rows, cache, batch, block_table):
        patches = kv_write.plan_patches(batch, block_table, TOKENS, BLOCK_SIZE, dtype)
        return kv_write.write_kv(rows, cache, np.int32(LAYER), patches, chip=chip, interpret=interpreter(mode))

    rng = np.random.default_rng(0)
    for sequences in BATCHES:
        batch, block_table = random_batch(rng, sequences, **TABLE)
        rows = rng.normal(size=(TOKENS, WIDTH)).astype(dtype)
        cache = rng.normal(size=(LAYERS, TABLE["blocks"], BLOCK_SIZE, WIDTH)).astype(dtype)
        want = cache.copy()
        for sequence, (cached, new) in enumerate(sequences):
            written = cache_rows(batch, block_table, sequence, cached + np.arange(new), BLOCK_SIZE)
            want[written] = rows[batch.query_offsets[sequence] :][:new]

        got = run_checked(write, rows, cache, batch, block_table)
        np.testing.assert_array_equal(np.asarray(got, np.float32), want.astype(np.float32))

"""The TPU's attention kernel: its DMAs under race detection, and its use of memory at a very long context."""

import math
import re
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.batches import LAYER, LAYERS, cache_rows, random_batch
from pallas_kernels.races import CHIP, both_dma_modes, interpreter, run_checked
from tpu_serve.devices.chips import LANES, SMEM_BYTES
from tpu_serve.operands.ragged import RaggedBatch
from tpu_serve.pallas_kernels.tpu.paged_attention import MAX_BLOCKS_PER_SEQUENCE, TABLE_ALIGNMENT, paged_attention

# All cases have the same shapes, so they share one compiled program. A tile has 32 tokens, a fetch has 128, and one
# DMA of the block table covers 2,048.
TOKENS, GROUP, HEAD_DIM, BLOCK_SIZE, SCALE = 96, 32, 64, 16, 0.11
TABLE = dict(entries=10, blocks=150, block_size=BLOCK_SIZE, blocks_per_sequence=2 * TABLE_ALIGNMENT)
# The cached tokens and the new tokens of each sequence.
BATCHES = {
    "no sequence in use": [],
    "one sequence": [(3, 1)],
    "every entry in use, so the ring of rows wraps twice": [(n, 1) for n in (0, 15, 16, 40, 5, 31, 1, 70, 2, 17)],
    "several fetches": [(127, 1), (128, 1), (250, 9), (126, 3)],
    "a sequence ends with a tile and the next fills one": [(9, 1), (110, 31), (120, 32), (4, 2)],
    "a sequence spans three tiles": [(7, 2), (3, 1), (90, 70), (20, 1), (0, 1), (33, 1), (18, 3)],
    "a row of the block table takes two DMAs": [(5, 1), (2080, 1), (20, 1)],
}


@pytest.fixture
def short_fetches(monkeypatch):
    """Makes short sequences need several fetches."""
    monkeypatch.setattr("tpu_serve.pallas_kernels.tpu.paged_attention.FETCH_TOKENS", 128)


@cache
def interpreted(mode):
    return jax.jit(partial(paged_attention, scale=SCALE, chip=CHIP, interpret=interpreter(mode)))


def softmax_attention(queries, keys, values):
    scores = np.einsum("tgd,sd->tgs", queries.astype(float), keys) * SCALE
    positions = np.arange(len(keys) - len(queries), len(keys))
    scores = np.where(np.arange(len(keys)) <= positions[:, None, None], scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ values


@both_dma_modes
@pytest.mark.parametrize("name", BATCHES)
def test_it_matches_numpy_without_races(name, mode, short_fetches):
    rng = np.random.default_rng(0)
    batch, block_table = random_batch(rng, BATCHES[name], **TABLE)
    queries = rng.normal(size=(TOKENS, 1, GROUP, HEAD_DIM)).astype(np.float32)
    kv_cache = np.full((LAYERS, TABLE["blocks"], BLOCK_SIZE, 2 * HEAD_DIM), np.nan, np.float32)
    want = np.zeros(queries.shape)
    for sequence, length in enumerate(batch.lengths[: len(BATCHES[name])]):
        rows = rng.normal(size=(length, 2 * HEAD_DIM)).astype(np.float32)
        kv_cache[cache_rows(batch, block_table, sequence, np.arange(length), BLOCK_SIZE)] = rows
        tokens = slice(*batch.query_offsets[sequence : sequence + 2])
        want[tokens, 0] = softmax_attention(queries[tokens, 0], *np.split(rows, 2, axis=1))

    got = run_checked(interpreted(mode), queries, kv_cache, np.int32(LAYER), batch, block_table)
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-5)


def traced(sequences, blocks_per_sequence, block_size):
    """Traces the kernel for one device's shard of Qwen3-30B-A3B, with a step of 2,048 tokens."""

    def integers(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.int32)

    return jax.jit(partial(paged_attention, scale=SCALE, chip=CHIP, interpret=False)).trace(
        jax.ShapeDtypeStruct((2048, 1, 8, 128), jnp.bfloat16),
        jax.ShapeDtypeStruct((48, 2**20 // block_size, block_size, 256), jnp.bfloat16),
        integers(),
        RaggedBatch(integers(sequences + 1), integers(sequences), integers(sequences)),
        integers(sequences, 1, blocks_per_sequence),
    )


def refs_in(memory_space, program):
    """Returns the types of the kernel's operands and scratch buffers that lie in a memory space."""
    (kernel,) = (eqn.params["jaxpr"] for eqn in program.jaxpr.eqns if eqn.primitive.name == "pallas_call")
    refs = [ref.aval for ref in kernel.invars if str(ref.aval.memory_space).lower() == memory_space]
    assert refs
    return refs


def smem_bytes(program):
    """Adds up SMEM with each last axis padded to whole lanes, and each array to 4 KiB."""
    sizes = [math.prod(ref.shape[:-1]) * -(-ref.shape[-1] // LANES) * LANES * 4 for ref in refs_in("smem", program)]
    return sum(-(-size // 4096) * 4096 for size in sizes)


@pytest.mark.parametrize(
    ("blocks_per_sequence", "block_size"), [(262_144 // 128, 128), (262_144 // 16, 16), (MAX_BLOCKS_PER_SEQUENCE, 16)]
)
def test_256_long_sequences_lower_and_fit_smem(blocks_per_sequence, block_size):
    program = traced(256, blocks_per_sequence, block_size)
    assert 4 * blocks_per_sequence < smem_bytes(program) <= SMEM_BYTES * 3 // 4

    # The cache and the block table are the program's arguments 1 and 6, and nothing but the kernel reads them.
    main = program.lower(lowering_platforms=("tpu",)).as_text().split("func.func")[1]
    _, *body = main.splitlines()
    (call,) = (line for line in body if re.search(r"%arg[16]\b", line))
    assert re.search(r"tpu_custom_call\(.*%arg1, %arg6\).*paged_attention", call)


def test_smem_does_not_grow_with_sequences_times_context():
    assert smem_bytes(traced(256, 2048, 128)) == smem_bytes(traced(8, 2048, 128))


@pytest.mark.parametrize("blocks_per_sequence", [TABLE_ALIGNMENT + 1, MAX_BLOCKS_PER_SEQUENCE + TABLE_ALIGNMENT])
def test_a_block_table_that_is_unaligned_or_too_long_is_refused(blocks_per_sequence):
    with pytest.raises(ValueError, match=f"block table's rows .* not {blocks_per_sequence}"):
        traced(8, blocks_per_sequence, 128)

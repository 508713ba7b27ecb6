"""One suite for every back end's paged attention, against plain softmax attention in numpy."""

import jax
import numpy as np
import pytest

from tpu_serve.operands.ragged import RaggedBatch, round_up
from tpu_serve.ops.attention import PagedAttention

LAYERS, LAYER, SCALE = 2, 1, 0.11
# (tokens in the cache, new tokens) of each sequence, and the padded token axis
BATCHES = {
    "mixed": ([(40, 1), (0, 37), (15, 1), (16, 1), (21, 60), (7, 3)], 112),
    "decodes": ([(n, 1) for n in (0, 1, 15, 16, 17, 31, 32, 90, 5)], 16),
    "one token": ([(3, 1)], 1),
    "several chunks": ([(1030, 1), (500, 75), (511, 1), (512, 1), (509, 5)], 96),
    "mostly padding": ([(9, 2)], 200),
    "no padding": ([(0, 64), (3, 64)], 128),
}


def softmax_attention(queries, keys, values):
    scores = np.einsum("thgd,shd->thgs", queries.astype(float), keys.astype(float)) * SCALE
    position = len(keys) - len(queries) + np.arange(len(queries))
    scores = np.where(np.arange(len(keys)) <= position[:, None, None, None], scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("thgs,shd->thgd", weights / weights.sum(-1, keepdims=True), values.astype(float))


def attend(backend, queries, keys, values, cache, batch, table, cache_scales=None):
    """Runs one layer. `table` has a row for each sequence of the batch, and the slots are in the opposite order."""
    attention, (offsets, lengths) = PagedAttention(cache_scales, *queries.shape[1:], SCALE), batch
    slots = np.where(lengths > 0, np.arange(len(table), 0, -1), 0).astype(np.int32)
    padding = round_up(table.shape[1], backend.block_table_alignment) - table.shape[1]
    by_slot = np.pad(table[::-1], [(1, 0), (0, padding)], mode="edge")[:, None]

    @jax.jit
    def run(queries, keys, values, cache, layer, batch, table):
        metadata = attention.prepare(cache, batch, table, len(queries), backend)
        return attention(queries, keys, values, cache, layer, metadata, backend)

    return run(queries, keys, values, cache, np.int32(LAYER), RaggedBatch(offsets, lengths, slots), by_slot)


def check(
    backend, sequences, tokens, *, kv_heads=2, group=8, head_dim=64, block_size=16, dtype="float32", with_nan=None
):
    rng = np.random.default_rng(0)
    counts, lengths = [new for _, new in sequences], [old + new for old, new in sequences]
    offsets = np.cumsum([0, *counts, 0, 0], dtype=np.int32)  # two sequences are unused
    block_counts = [-(-length // block_size) for length in lengths]
    free = list(rng.permutation(sum(block_counts) + 2))
    table = np.full((len(sequences) + 2, max(block_counts) + 1), free.pop(), np.int32)

    # NaN lies in unused blocks, in the unused rows of used blocks, in other layers and in padding tokens.
    width = backend.cache_row(kv_heads, head_dim, dtype).width
    before = np.full((LAYERS, sum(block_counts) + 2, block_size, kv_heads, width // kv_heads), np.nan, dtype)
    after = before.copy()
    queries = np.full((tokens, kv_heads, group, head_dim), np.nan, dtype)
    keys, values = np.full((2, tokens, kv_heads, head_dim), np.nan, dtype)
    want = []
    for i, (old, new) in enumerate(sequences):
        table[i, : block_counts[i]] = [free.pop() for _ in range(block_counts[i])]
        k, v = (rng.normal(size=(2, old + new, kv_heads, head_dim)) * (np.nan if i == with_nan else 1)).astype(dtype)
        span = slice(offsets[i], offsets[i + 1])
        queries[span], keys[span], values[span] = rng.normal(size=queries[span].shape) * 2, k[old:], v[old:]
        rows = np.pad(np.concatenate([k, v], -1), [(0, 0), (0, 0), (0, width // kv_heads - 2 * head_dim)])
        block, row = np.divmod(np.arange(old + new), block_size)
        after[LAYER, table[i, block], row] = rows
        before[LAYER, table[i, block[:old]], row[:old]] = rows[:old]
        want.append(softmax_attention(queries[span], k, v))

    batch = offsets, np.array([*lengths, 0, 0], np.int32)
    cache = before.reshape(*before.shape[:3], width).view(backend.buffer_dtype(dtype))
    got, cache = attend(backend, queries, keys, values, cache, batch, table)
    tolerance = 1e-5 if dtype == "float32" else 2e-2  # bfloat16 keeps 8 bits of outputs as large as 4
    np.testing.assert_allclose(np.asarray(got, float)[: sum(counts)], np.concatenate(want), rtol=0, atol=tolerance)
    np.testing.assert_array_equal(np.asarray(cache).view(dtype).astype(float).reshape(after.shape), after.astype(float))


@pytest.mark.parametrize("batch", BATCHES)
def test_batch_shapes(backend, batch):
    check(backend, *BATCHES[batch])


@pytest.mark.parametrize(
    ("kv_heads", "group", "head_dim", "dtype"),
    [
        (1, 8, 128, "bfloat16"),
        (3, 2, 64, "bfloat16"),
        (2, 12, 128, "float32"),
        (2, 1, 32, "float32"),
        (1, 7, 76, "float32"),
    ],
)
def test_head_shapes(backend, kv_heads, group, head_dim, dtype):
    check(backend, *BATCHES["mixed"], kv_heads=kv_heads, group=group, head_dim=head_dim, dtype=dtype)


@pytest.mark.parametrize("block_size", [48, 1024])
def test_block_sizes(backend, block_size):
    check(backend, *BATCHES["several chunks"], kv_heads=1, block_size=block_size)


def test_several_fetches_and_tiles(backend):
    """On a TPU. One sequence ends with a tile, and the next spans two; each crosses the end of a fetch."""
    sequences = [(4096, 1), (4095, 1), (4090, 4), (4060, 58), (4030, 75), (2000, 1)]
    check(backend, sequences, 144, kv_heads=1, group=16, block_size=512)


@pytest.mark.parametrize(("kv_heads", "head_dim", "dtype"), [(1, 128, "bfloat16"), (3, 64, "float32")])
def test_a_cache_in_fp8(backend, kv_heads, head_dim, dtype):
    """A prompt, and then a second step. Powers of two as scales leave nothing to rounding; the last one saturates."""
    rng, lengths = np.random.default_rng(0), np.array([45, 70], np.int32)
    scales = 2.0 ** np.array([[-3, 2, -8], [1, -5, -8]], np.float32)[:, :kv_heads]
    queries = rng.normal(size=(2, 70, kv_heads, 4, head_dim)).astype(dtype)
    keys, values = fresh = rng.normal(size=(2, 2, 70, kv_heads, head_dim)).astype(dtype)
    each = scales[:, None, None, :, None]
    stored = np.clip(fresh / each, -448, 448).astype("float8_e4m3fn").astype(float) * each

    row = backend.cache_row(kv_heads, head_dim, "float8_e4m3fn")
    assert row.width * np.dtype(row.dtype).itemsize == kv_heads * 2 * head_dim
    leftovers = rng.integers(0, 256, (LAYERS, 6, 32, kv_heads * 2 * head_dim), np.uint8)  # with NaN among them
    cache, table = leftovers.view(row.dtype), np.array([[4, 1, 0], [2, 5, 3]], np.int32)

    for starts, ends in ([0, 0], [44, 13]), ([44, 13], lengths):
        spans = [np.s_[i, start:end] for i, (start, end) in enumerate(zip(starts, ends, strict=True))]
        new = [np.concatenate([each[span] for span in spans] + [each[0]])[:64] for each in (queries, keys, values)]
        offsets = np.cumsum([0, *np.subtract(ends, starts)], dtype=np.int32)
        got, cache = attend(backend, *new, cache, (offsets, np.array(ends, np.int32)), table, scales)
        want = [softmax_attention(queries[span], *stored[:, i, : ends[i]]) for i, span in enumerate(spans)]
        tolerance = 1e-5 if dtype == "float32" else 2e-2
        np.testing.assert_allclose(np.asarray(got, float)[: offsets[-1]], np.concatenate(want), rtol=0, atol=tolerance)


def test_decodes_far_apart_in_length(backend):
    """On a GPU they are split, and the short ones leave some splits empty."""
    check(backend, [(700, 1), (0, 1), (130, 1)], 4, head_dim=128, dtype="bfloat16")


def test_more_sequences_than_a_wave_of_writes(backend):
    check(backend, [(i % 3, 1) for i in range(131)], 144, kv_heads=1)


@pytest.mark.parametrize("with_nan", [1, 2])
def test_nan_in_one_sequence_reaches_no_other(backend, with_nan):
    check(backend, *BATCHES["mixed"], with_nan=with_nan)

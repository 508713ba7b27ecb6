"""What only the native CPU kernels have."""

import ml_dtypes
import numpy as np
import pytest
from ops.test_attention import SCALE, softmax_attention
from ops.test_matmul import GROUPS, check

from tpu_serve.backends import choose_backend
from tpu_serve.backends.cpu import library
from tpu_serve.operands.epilogue import SWIGLU
from tpu_serve.operands.ragged import RaggedBatch


@pytest.mark.parametrize(
    ("dtype", "block", "asymmetric", "quantize_activations"),
    [
        ("bfloat16", None, False, False),
        ("bfloat16", 32, True, False),
        ("float8_e4m3fn", None, False, False),
        ("float8_e4m3fn", 32, False, False),
        ("float8_e4m3fn", 128, False, True),
        ("int8", None, True, False),
        ("int8", 64, False, False),
        ("int8", 128, False, True),
        ("int4", None, False, False),
        ("int4", 32, False, False),
        ("int4", 64, True, False),
        ("int4", 8, True, False),
    ],
)
def test_products_of_bfloat16_are_exact_in_blocks_of_any_size(dtype, block, asymmetric, quantize_activations):
    """With AVX-512 they have instructions of their own, for blocks of a multiple of 32."""
    options = dict(epilogue=SWIGLU, inputs=256, outputs=71, x_dtype="bfloat16", block=block, asymmetric=asymmetric)
    check(choose_backend("auto", "cpu", "cpu"), [5, 0, 1, 2, 3, 4, 12], 30, dtype, quantize_activations, **options)


@pytest.mark.parametrize("groups", ["dense, one row", "padding tokens"])
def test_the_wide_panels_of_a_decode(groups):
    check(
        choose_backend("auto", "cpu", "cpu"), *GROUPS[groups], "int8", False, epilogue=SWIGLU, inputs=32, outputs=20_011
    )


def test_a_cache_of_fp8():
    assert library.register() is None
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(48, 2, 2, 76)) * rng.choice([0.01, 1], (48, 2, 2, 76))).astype(ml_dtypes.float8_e4m3fn)
    queries = rng.normal(size=(5, 2, 3, 76)).astype(np.float32)
    batch = RaggedBatch(*(np.array(field, np.int32) for field in ([0, 5], [41], [0])))
    cache, table = rows.view(np.uint8).reshape(1, 3, 16, -1), np.array([[[0, 1, 2]]], np.int32)
    got = choose_backend("auto", "cpu", "cpu").paged_attention(queries, cache, np.int32(0), batch, table, scale=SCALE)
    np.testing.assert_allclose(got, softmax_attention(queries, rows[:41, :, 0], rows[:41, :, 1]), rtol=0, atol=1e-5)

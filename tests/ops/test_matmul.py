"""One suite for every back end's grouped matmul, against numpy in float64."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from tpu_serve.backends.gpu import GpuBackend
from tpu_serve.devices.cards import CARDS
from tpu_serve.operands.epilogue import IDENTITY, SWIGLU, Epilogue
from tpu_serve.operands.weight import Weight

LAYERS, LAYER = 2, 1
GROUPS = {
    "mixed": ([5, 0, 37, 1, 0, 27], 70),
    "empty experts around one": ([0, 0, 3, 0], 8),
    "all rows in one expert": ([0, 96, 0], 96),
    "padding tokens": ([2, 1, 4], 100),
    "no rows at all": ([0, 0], 16),
    "whole tiles": ([32, 64, 32], 128),
    "dense, one row": ([1], 1),
}
ARITHMETIC = [
    ("bfloat16", False),
    ("float32", False),
    ("int8", False),
    ("int8", True),
    ("float8_e4m3fn", False),
    ("float8_e4m3fn", True),
]
# Epilogues that no model has and no kernel knows of.
CLAMPED = Epilogue("clamped", 2, lambda gate, up: jnp.minimum(gate, 0.5) * (jnp.clip(up, -0.5, 0.5) + 1))
OF_THREE = Epilogue("of three", 3, lambda a, b, c: jnp.maximum(a, 0) * b + c)
IN_NUMPY = {
    IDENTITY: lambda y: y,
    SWIGLU: lambda gate, up: gate / (1 + np.exp(-gate)) * up,
    CLAMPED: lambda gate, up: np.minimum(gate, 0.5) * (np.clip(up, -0.5, 0.5) + 1),
    OF_THREE: lambda a, b, c: np.maximum(a, 0) * b + c,
}


def random_weights(rng, dtype, shape, blocks, asymmetric):
    limit, by_block = 8 if dtype == "int4" else 128, (*shape[:3], blocks)
    if dtype.startswith("int"):
        values = rng.integers(-limit, limit, shape).astype(dtype)
    elif dtype == "float8_e4m3fn":  # every code but the two NaNs, subnormals and the negative zero included
        values = rng.choice(np.setdiff1d(np.arange(256), [0x7F, 0xFF]), shape).astype(np.uint8).view(dtype)
    else:
        values = (rng.normal(size=shape) / 16).astype(dtype)
    scales = rng.uniform(1e-4, 1e-3, by_block).astype(np.float32) if blocks > 1 or values.itemsize == 1 else None
    return values, scales, rng.integers(-limit, limit, by_block).astype(np.float32) if asymmetric else None


def on_device(values, scales, zeros, backend, quantize_activations):
    scheme = backend.scheme(values.dtype.name, quantize_activations)
    if scheme.dtype == "float8_e4m3b11fnuz":
        values, scales = (values.astype(np.float32) / 16).astype(scheme.dtype), scales * 16
    if scheme.dtype == "int4":
        nibbles = (values.astype(np.int64) % 16).reshape(*values.shape[:3], -1, 8)
        values = (nibbles @ 16 ** np.arange(8)).astype(np.uint32)
    arrays = (values.view(backend.buffer_dtype(scheme.dtype)), scales, zeros)
    if not scheme.outputs_first:
        arrays = (
            arrays[0].swapaxes(2, 3),
            *jax.tree.map(lambda array: array.swapaxes(2, 3)[:, :, :, None], arrays[1:]),
        )
    return Weight(*jax.tree.map(jnp.asarray, arrays), scheme, jnp.int32(LAYER))


def expected(x, values, scales, zeros, sizes, epilogue, quantize_activations):
    x = x.astype(np.float32)[: sum(sizes)]
    if quantize_activations:
        limit = np.float32(127 if values.dtype == np.int8 else ml_dtypes.finfo(values.dtype).max)
        factor = limit / np.abs(x).max(1, keepdims=True)
        x = (np.rint(x * factor) if values.dtype == np.int8 else (x * factor).astype(values.dtype)).astype(float)
        x /= factor

    def spread(by_block, absent):
        return absent if by_block is None else by_block[LAYER].repeat(values.shape[3] // by_block.shape[3], axis=2)

    matrices = ((values[LAYER].astype(float) - spread(zeros, 0)) * spread(scales, 1))[..., : x.shape[1]]
    y = np.einsum("mk,mnk->mn", x, matrices[np.repeat(np.arange(len(sizes)), sizes)])
    return IN_NUMPY[epilogue](*np.split(y, epilogue.projections, axis=1))


def check(
    backend,
    sizes,
    rows,
    dtype,
    quantize_activations,
    *,
    epilogue=IDENTITY,
    inputs=128,
    outputs=128,
    x_dtype="float32",
    block=None,
    asymmetric=False,
):
    rng = np.random.default_rng(0)
    blocks = -(-inputs // (block or inputs))
    shape = (LAYERS, len(sizes), outputs * epilogue.projections, blocks * (block or inputs))
    values, scales, zeros = random_weights(rng, dtype, shape, blocks, asymmetric)
    x = (rng.normal(size=(rows, inputs)) * rng.uniform(0.2, 3, (rows, 1))).astype(x_dtype)
    # NaN in padding rows, other layers and empty groups must not reach the result.
    x[sum(sizes) :] = np.nan
    poisoned = values if scales is None else scales
    poisoned[1 - LAYER] = poisoned[:, np.equal(sizes, 0)] = np.nan

    weight = on_device(values, scales, zeros, backend, quantize_activations)
    run = jax.jit(lambda *args: backend.grouped_matmul(*args, epilogue=epilogue, out_dtype=jnp.float32))
    got = np.asarray(run(x, weight, jnp.array(sizes, jnp.int32)))
    want = expected(x, values, scales, zeros, sizes, epilogue, quantize_activations)
    assert got.shape == (rows, outputs)
    np.testing.assert_allclose(got[: sum(sizes)], want, rtol=0, atol=2e-6 * np.abs(want).max(initial=0))


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize(("dtype", "quantize_activations"), [("bfloat16", False), ("int8", True)])
def test_group_shapes(backend, groups, dtype, quantize_activations):
    check(backend, *GROUPS[groups], dtype, quantize_activations)


@pytest.mark.parametrize(("epilogue", "x_dtype"), [(IDENTITY, "float32"), (SWIGLU, "bfloat16")])
@pytest.mark.parametrize(("dtype", "quantize_activations"), ARITHMETIC[:1] + ARITHMETIC[2:])
def test_arithmetic(backend, dtype, quantize_activations, epilogue, x_dtype):
    check(backend, *GROUPS["mixed"], dtype, quantize_activations, epilogue=epilogue, x_dtype=x_dtype, outputs=384)


@pytest.mark.parametrize(("dtype", "quantize_activations"), ARITHMETIC)
def test_widths_that_fill_no_vector(backend, dtype, quantize_activations):
    outputs = -(-71 // backend.alignment) * backend.alignment
    check(backend, [4, 3], 9, dtype, quantize_activations, epilogue=SWIGLU, inputs=43, outputs=outputs)


@pytest.mark.parametrize(
    ("dtype", "block", "asymmetric", "quantize_activations"),
    [
        ("float8_e4m3fn", 128, False, False),
        ("float8_e4m3fn", 128, False, True),
        ("float8_e4m3fn", 32, False, False),
        ("int8", 128, False, True),
        ("int8", 128, True, False),
        ("int8", 64, True, False),
        ("int8", None, True, False),
        ("int4", None, False, False),
        ("int4", 128, False, False),
        ("int4", 128, True, False),
        ("int4", 32, False, False),
        ("int4", 8, True, False),
        ("bfloat16", 32, True, False),  # as when plain and quantized projections are joined
    ],
)
def test_blocks_and_zero_points(backend, dtype, block, asymmetric, quantize_activations):
    """The inputs end within the last block."""
    options = dict(epilogue=SWIGLU, inputs=328, block=block, asymmetric=asymmetric)
    check(backend, *GROUPS["mixed"], dtype, quantize_activations, **options)


@pytest.mark.parametrize("dtype", ["int4", "int8"])
def test_whole_blocks_stay_exact_in_bfloat16(backend, dtype):
    check(backend, *GROUPS["padding tokens"], dtype, False, inputs=256, block=128, asymmetric=True, x_dtype="bfloat16")


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_quantized_rows_by_their_sources_with_a_nan_and_zeros(backend, dtype):
    rng, sources = np.random.default_rng(0), np.array([2, 2, 0, 1, 3])
    weights, x = random_weights(rng, dtype, (LAYERS, 2, 128, 128), 1, False), rng.normal(size=(4, 128)).astype("f4")
    x[1, 5], x[3] = np.nan, 0
    run = jax.jit(lambda *args: backend.grouped_matmul(*args, sources=sources))
    got = np.asarray(run(x, on_device(*weights, backend, True), jnp.array([1, 4])))
    want = expected(x[sources], *weights, [1, 2], IDENTITY, True)
    np.testing.assert_allclose(got[:3], want, rtol=0, atol=2e-6 * np.abs(want).max())
    assert np.isnan(got[3]).all() and not got[4].any()


@pytest.mark.parametrize("epilogue", [CLAMPED, OF_THREE], ids=lambda epilogue: epilogue.name)
def test_a_new_epilogue_needs_no_change_to_a_kernel(backend, epilogue):
    check(backend, *GROUPS["mixed"], "int8", False, epilogue=epilogue, outputs=256)


def test_gate_and_up_in_several_panels(backend):
    check(backend, [3, 0, 34], 40, "int8", False, epilogue=SWIGLU, inputs=32, outputs=2560)


@pytest.mark.parametrize("block", [None, 128])
def test_groups_that_fill_the_largest_tiles(backend, block):
    check(backend, [300, 0, 129], 440, "int8", False, inputs=256, block=block, x_dtype="bfloat16")


def on_card(name):
    return GpuBackend("cpu", card=replace(CARDS[name], cores=1))  # so that no tile shrinks to spread the work


@pytest.mark.parametrize("card", ["a100", "h100"])
@pytest.mark.parametrize("quantize_activations", [False, True])
def test_cards_that_widen_fp8(card, quantize_activations):
    check(on_card(card), [140, 0, 3], 150, "float8_e4m3fn", quantize_activations, epilogue=SWIGLU, x_dtype="bfloat16")


@pytest.mark.parametrize(
    ("dtype", "form", "splits"),
    [
        ("float8_e4m3fn", dict(inputs=2048, x_dtype="bfloat16"), 4),
        ("float8_e4m3fn", dict(inputs=1000, x_dtype="bfloat16"), 4),  # the last part ends within a step
        ("float8_e4m3fn", dict(inputs=768, x_dtype="bfloat16", block=128), 2),
        ("int4", dict(inputs=1024, x_dtype="bfloat16", block=128, asymmetric=True), 4),
        ("int4", dict(inputs=1024, block=32), 4),
        ("int8", dict(inputs=640, x_dtype="bfloat16", block=128), 1),
    ],
)
def test_a_gpu_splits_the_inputs_of_a_dense_decode(monkeypatch, dtype, form, splits):
    from tpu_serve.pallas_kernels.gpu import grouped_matmul as gpu

    used = []

    def noting(*arguments, real=gpu.choose_tiling):
        used.append(real(*arguments))
        return used[-1]

    monkeypatch.setattr(gpu, "choose_tiling", noting)
    check(GpuBackend("cpu", card=CARDS["h100"]), [21], 32, dtype, False, outputs=72, **form)
    assert [tiling.splits for tiling in used] == [splits]


@pytest.mark.parametrize("inputs", [42, 43])
def test_a_gpu_reads_gates_in_pairs_only_where_they_divide(inputs):
    check(on_card("h100"), [4, 3], 9, "float8_e4m3fn", False, epilogue=SWIGLU, inputs=inputs, x_dtype="bfloat16")


@pytest.mark.parametrize(
    ("card", "dtype", "quantize_activations", "block"),
    [
        ("h100", "int8", True, None),
        ("h100", "int8", False, 32),
        ("h100", "float8_e4m3fn", False, 128),
        ("l4", "float8_e4m3fn", True, 128),
        ("a100", "float8_e4m3fn", False, None),
    ],
)
def test_a_gpu_reading_bytes_in_pairs(monkeypatch, card, dtype, quantize_activations, block):
    from tpu_serve.pallas_kernels.gpu import grouped_matmul as gpu  # the newest JAX cannot import it

    monkeypatch.setattr(gpu, "OVERFLOWING", range(2**17, 2**32))  # the weights, but not the rows
    check(on_card(card), *GROUPS["mixed"], dtype, quantize_activations, epilogue=SWIGLU, inputs=328, block=block)

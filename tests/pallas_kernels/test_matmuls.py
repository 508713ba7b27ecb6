"""The matmul kernels: the fused experts' DMAs under race detection, and epilogues other than SwiGLU."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.races import CHIP, both_dma_modes, interpreter, run_checked
from tpu_serve.devices.cards import CARDS
from tpu_serve.operands.epilogue import SWIGLU, Epilogue
from tpu_serve.operands.weight import Scheme, Weight
from tpu_serve.pallas_kernels.tpu import experts, grouped_matmul

LAYERS, LAYER = 2, 1
SQUARED_RELU = Epilogue("squared ReLU", 1, lambda y: jnp.maximum(y, 0) ** 2)
THREE_WAY = Epilogue("three projections", 3, lambda a, b, c: a * b - c)
other_epilogues = pytest.mark.parametrize("epilogue", [SQUARED_RELU, THREE_WAY], ids=lambda epilogue: epilogue.name)


def random_weight(rng, groups, inputs, outputs, *, outputs_first=False):
    """Returns an int8 weight with a scale per output, and the [groups, inputs, outputs] matrices that it stands for."""
    values = rng.integers(-127, 128, (LAYERS, groups, inputs, outputs), np.int8)
    scales = rng.uniform(5e-4, 1e-3, (LAYERS, groups, 1, outputs)).astype(np.float32)
    arrays = (values.swapaxes(2, 3), scales.swapaxes(2, 3)) if outputs_first else (values, scales[:, :, None])
    weight = Weight(*map(jnp.asarray, arrays), None, Scheme("int8", outputs_first=outputs_first), jnp.int32(LAYER))
    return weight, values[LAYER] * scales[LAYER].astype(float)


def project(x, matrix, epilogue):
    return np.asarray(epilogue.function(*np.split(x.astype(float) @ matrix, epilogue.projections, axis=1)))


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want).max())


def check_experts(mode, epilogue, tokens, hidden, intermediate, routings):
    """Runs the fused kernel once for each routing, which gives the number of tokens that choose each expert."""
    rng, groups = np.random.default_rng(0), len(routings[0])
    gate_up, gate_up_matrices = random_weight(rng, groups, hidden, epilogue.projections * intermediate)
    down, down_matrices = random_weight(rng, groups, intermediate, hidden)
    x = rng.normal(size=(tokens, hidden)).astype(np.float32)
    options = dict(epilogue=epilogue, rows_per_group=4, chip=CHIP, interpret=interpreter(mode))
    kernel = jax.jit(partial(experts.routed_experts, **options))
    for sizes in routings:
        is_chosen = np.stack([rng.permutation(tokens) < size for size in sizes], axis=1)
        chosen = np.where(is_chosen, np.arange(groups), groups).astype(np.int32)
        routing_weights = rng.uniform(0.1, 1, chosen.shape).astype(np.float32)
        results = np.stack([project(x, matrix, epilogue) for matrix in gate_up_matrices]) @ down_matrices
        want = np.einsum("tg,gth->th", is_chosen * routing_weights, results)
        assert_close(run_checked(kernel, x, gate_up, down, chosen, routing_weights), want)


@both_dma_modes
def test_fused_experts_with_one_panel_per_weight_have_no_races(mode):
    check_experts(mode, SWIGLU, 8, 128, 128, [[0, 0, 0, 0], [0, 0, 3, 0], [2, 0, 8, 1]])


@both_dma_modes
def test_fused_experts_with_several_parts_panels_and_visits_have_no_races(monkeypatch, mode):
    """`gate_up` has three panels and `down` has two. With one token, one of the two parts has no visit."""
    small = experts._Tiling(2, 32, 16, (16,), capacity=16, gate_up_columns=128, down_columns=128)
    monkeypatch.setattr(experts, "_tiling", lambda *_: small)
    check_experts(mode, SWIGLU, 40, 256, 384, [[37, 0, 3], [0, 1, 0]])


@other_epilogues
def test_fused_experts_apply_any_epilogue(epilogue):
    check_experts("on_wait", epilogue, 8, 128, 128, [[2, 5]])


@other_epilogues
def test_the_tpu_matmul_applies_any_epilogue(epilogue):
    rng = np.random.default_rng(0)
    weight, matrices = random_weight(rng, 2, 128, epilogue.projections * 128)
    x = rng.normal(size=(9, 128)).astype(np.float32)
    options = dict(epilogue=epilogue, out_dtype=x.dtype, rows_per_group=4, chip=CHIP, interpret=interpreter("on_wait"))
    got = run_checked(jax.jit(partial(grouped_matmul.grouped_matmul, **options)), x, weight, np.int32([4, 5]))
    assert_close(got, np.concatenate([project(x[:4], matrices[0], epilogue), project(x[4:], matrices[1], epilogue)]))


@pytest.mark.parametrize(
    ("epilogue", "rows", "splits"),
    [(SQUARED_RELU, 3, 4), (THREE_WAY, 70, 1)],
    ids=["split inputs", "three projections"],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_gpu_matmul_applies_any_epilogue(monkeypatch, epilogue, rows, splits, dtype):
    """The epilogue must see complete sums even if the inputs are split, and tiles must stay powers of two."""
    from tpu_serve.pallas_kernels.gpu import grouped_matmul as gpu  # the newest JAX cannot import it

    tilings = []

    def recording(*arguments, real=gpu.choose_tiling):
        tilings.append(real(*arguments))
        return tilings[-1]

    monkeypatch.setattr(gpu, "choose_tiling", recording)
    rng, card = np.random.default_rng(0), replace(CARDS["h100"], cores=2)
    weight, (matrix,) = random_weight(rng, 1, 1024, epilogue.projections * 72, outputs_first=True)
    x = rng.normal(size=(rows, 1024)).astype(dtype)
    options = dict(sources=None, epilogue=epilogue, out_dtype="float32", rows_per_group=rows, card=card, interpret=True)
    got = jax.jit(partial(gpu.grouped_matmul, **options))(x, weight, np.int32([rows]))
    assert_close(got, project(x, matrix, epilogue))
    (tiling,) = tilings
    assert tiling.splits == splits and tiling.rows in (16, 32, 64, 128)

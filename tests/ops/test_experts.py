"""One suite for every back end's routed experts, against numpy in float64."""

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from ops.test_matmul import CLAMPED, LAYER, LAYERS, expected, on_card, on_device, random_weights
from tpu_serve.backends.tpu import TpuBackend
from tpu_serve.devices.chips import CHIPS
from tpu_serve.operands.epilogue import IDENTITY, SWIGLU
from tpu_serve.pallas_kernels.tpu import experts as tpu

# The tokens of each expert, all tokens, and the rows that an expert is expected to get.
ROUTES = {
    "mixed": ([5, 0, 37, 1, 16, 27], 41, 12),
    "decode": ([1, 0, 2], 3, 1),
    "no expert here": ([0, 0], 16, 1),
    "several steps": ([140, 9], 140, 64),
}


def check(backend, sizes, tokens, rows_per_group, dtype, *, narrow=False, x_dtype="float32", sick=None, **form):
    rng, groups, asymmetric = np.random.default_rng(0), len(sizes), form.get("asymmetric", False)
    hidden, inner, block = form.get("hidden", 128), form.get("inner", 128), form.get("block")
    epilogue = form.get("epilogue", SWIGLU)

    def weights(inputs, outputs):
        blocks = -(-inputs // (block or inputs))
        made = random_weights(rng, dtype, (LAYERS, groups, outputs, blocks * (block or inputs)), blocks, asymmetric)
        poisoned = made[0] if made[1] is None else made[1]  # NaN in unused weights must not reach the result
        poisoned[1 - LAYER] = poisoned[:, np.equal(sizes, 0)] = np.nan
        return made

    gate_up, down = weights(hidden, 2 * inner), weights(inner, hidden)
    takes = np.stack([rng.permutation(tokens) < size for size in sizes], axis=1)
    chosen = rng.permuted(np.where(takes, np.arange(groups), groups), axis=1).astype(np.int32)
    routing_weights = np.where(chosen < groups, rng.uniform(0.1, 1, chosen.shape), np.nan).astype(np.float32)
    x = np.where(takes.any(1, keepdims=True), rng.normal(size=(tokens, hidden)), np.nan).astype(x_dtype)
    x[sick or []] = np.nan

    want = np.zeros((tokens, hidden))
    for group in np.flatnonzero(sizes):
        own, only = np.nonzero(chosen == group), np.eye(groups, dtype=int)[group] * sizes[group]
        activated = expected(x[own[0]], *gate_up, only, epilogue, narrow).astype(x_dtype)
        want[own[0]] += routing_weights[own][:, None] * expected(activated, *down, only, IDENTITY, narrow)

    run = jax.jit(lambda *given: backend.routed_experts(*given, epilogue=epilogue, rows_per_group=rows_per_group))
    got = run(x, on_device(*gate_up, backend, narrow), on_device(*down, backend, narrow), chosen, routing_weights)
    # Where the activation is rounded, a value may fall on the other side, and bfloat16 results are rounded too.
    tolerance = 1e-2 if narrow or x_dtype == "bfloat16" else 1e-5
    np.testing.assert_allclose(np.asarray(got, float), want, rtol=0, atol=tolerance * np.nanmax(np.abs(want)))


@pytest.mark.parametrize("routes", ROUTES)
def test_routes(backend, routes):
    check(backend, *ROUTES[routes], "bfloat16", x_dtype="bfloat16")


@pytest.mark.parametrize(("experts", "top_k", "renormalize"), [(128, 8, True), (40, 6, False), (3, 3, True)])
def test_the_likeliest_experts_and_their_routing_weights(backend, experts, top_k, renormalize):
    logits = np.random.default_rng(0).normal(size=(9, experts)).astype(np.float32)
    logits[0], logits[1], logits[2], logits[3] = 2, logits[1] + 200, logits[2] - 200, logits[3].round() + 0.5
    logits[-2:] = np.array([[0x7FFFFFFF], [0xFFFFFFFF]], np.uint32).view(np.float32)  # the first and the last NaN
    run = jax.jit(lambda it: backend.softmax_top_k(it, top_k, renormalize=renormalize))
    routing_weights, chosen = map(np.asarray, run(logits))

    order = np.argsort(-logits[:-2], kind="stable")
    weights = np.exp(np.take_along_axis(logits[:-2], order, 1).astype(float))
    total = weights[:, : top_k if renormalize else None].sum(1, keepdims=True)
    assert chosen[:-2].tolist() == order[:, :top_k].tolist()
    np.testing.assert_allclose(routing_weights[:-2], weights[:, :top_k] / total, rtol=2e-6)
    assert np.isnan(routing_weights[-2:]).all() and all(
        len(set(row) & set(range(experts))) == top_k for row in chosen[-2:]
    )


@pytest.mark.parametrize(("tokens", "top_k", "groups"), [(1, 1, 1), (5, 3, 7), (700, 6, 9)])
def test_a_gpu_sorts_the_choices_stably(tokens, top_k, groups):
    chosen = np.random.default_rng(2).integers(groups + 1, size=(tokens, top_k), dtype=np.int32)
    chosen[0, 0] = 0
    sources, places, sizes = map(np.asarray, jax.jit(lambda it: on_card("h100").sort_by_group(it, groups))(chosen))
    order = np.argsort(chosen.ravel(), kind="stable")[: (chosen < groups).sum()]
    assert sizes.tolist() == np.bincount(chosen.ravel(), minlength=groups)[:groups].tolist()
    assert sources[: len(order)].tolist() == (order // top_k).tolist()
    assert places.ravel()[order].tolist() == list(range(len(order)))


@pytest.fixture
def pallas():
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(uninitialized_memory="nan", out_of_bounds_reads="raise")):
        yield TpuBackend("cpu", CHIPS["v6e"])


@pytest.mark.parametrize(
    ("dtype", "form"),
    [
        ("int8", dict(narrow=True, x_dtype="bfloat16")),
        ("float8_e4m3fn", dict(block=128, hidden=384, inner=256)),
        ("int4", dict(block=96, asymmetric=True)),  # both matrices' inputs end within a block
        ("int8", dict(epilogue=CLAMPED)),
    ],
)
def test_formats_in_the_fused_kernel(pallas, dtype, form):
    check(pallas, [3, 0, 17], 20, 8, dtype, **form)


def test_nan_in_one_token_reaches_no_other(pallas):
    check(pallas, [9, 4], 9, 4, "bfloat16", x_dtype="bfloat16", sick=[3])


def test_parts_panels_and_several_visits_of_an_expert(pallas, monkeypatch):
    """As with little VMEM for a large model."""
    small = tpu._Tiling(2, 48, 16, (16,), 32, gate_up_columns=128, down_columns=128)
    monkeypatch.setattr(tpu, "_tiling", lambda *_: small)
    check(pallas, [83, 0, 5], 85, 1, "int8", hidden=256, inner=384)

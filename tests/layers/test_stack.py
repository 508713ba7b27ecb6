"""Layers run as loops over their repeating pattern, in the right order, and each kind is compiled once."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from full_size import FP8, QWEN3_30B, absent, plan_for
from hypothesis import given
from hypothesis import strategies as st

from tpu_serve.layers.stack import LayerStack, Loop, fold_into_loops
from tpu_serve.runner.step import compile_step, trace_step


def unrolled(loops):
    bodies = (([loop.body] if isinstance(loop.body, int) else unrolled(loop.body)) * loop.repeats for loop in loops)
    return [kind for body in bodies for kind in body]


def count_bodies(loops):
    return sum(1 if isinstance(loop.body, int) else count_bodies(loop.body) for loop in loops)


def order_of(letters):
    return ["ABC".index(letter) for letter in letters]


@given(st.lists(st.tuples(st.text("ABC", min_size=1, max_size=5), st.integers(1, 6)), max_size=5))
def test_the_loops_unroll_to_the_order_that_they_came_from(patterns):
    order = order_of("".join(pattern * repeats for pattern, repeats in patterns))
    assert unrolled(fold_into_loops(order)) == order


@pytest.mark.parametrize(
    ("letters", "bodies"),
    [
        ("A" * 48, 1),
        ("A" + "B" * 45, 2),
        ("AB" * 24, 2),
        ("AAAB" * 12, 2),
        ("AB" * 24 + "A", 3),
        ("C" + "AABAC" * 9, 5),
    ],
)
def test_a_repeating_pattern_has_few_bodies(letters, bodies):
    assert count_bodies(fold_into_loops(order_of(letters))) == bodies


def test_runs_nest_inside_a_pattern():
    assert fold_into_loops(order_of("AAAB" * 2)) == (Loop((Loop(0, 3), Loop(1, 1)), 2),)


@pytest.mark.parametrize("letters", ["A", "ABABAB", "CAABAABAABCA", "ABCCBA"])
def test_each_layer_runs_in_its_place_with_its_own_weights(letters):
    """Each layer's only weight is its own index, and layers of kind C give no output."""
    declared = LayerStack.of(list(enumerate(letters)))
    stack = declared.grouped(lambda layer: layer[1], lambda layers: jnp.array([index for index, _ in layers]))
    kinds = list(dict.fromkeys(letters))

    def run_layer(weight, at, carry):
        log, count = carry
        entry = jnp.array([weight, at.layer, at.earlier[at.kind]])
        return (log.at[count].set(entry), count + 1), None if kinds[at.kind] == "C" else weight

    (log, _), outputs = jax.jit(lambda: stack.scan(run_layer, (jnp.zeros((len(letters), 3), int), 0)))()
    np.testing.assert_array_equal(log, [[i, i, letters[:i].count(kind)] for i, kind in enumerate(letters)])
    assert outputs.tolist() == [i for i, kind in enumerate(letters) if kind != "C"]


def alternating(folder, layers, hardware):
    """Plans Qwen3-30B with dense and MoE layers in turn."""
    model = QWEN3_30B | dict(num_hidden_layers=layers, decoder_sparse_step=2)
    return plan_for(folder, model, FP8, hardware, dict(max_model_len=2048))


@pytest.mark.parametrize("layers", [8, 48])
def test_two_alternating_kinds_compile_two_layer_bodies_at_any_depth(tmp_path, layers):
    """Every layer body has exactly one call of the attention kernel."""
    plan = alternating(tmp_path, layers, "cpu")
    compiled = compile_step(plan, plan.stages[0], 16).as_text()
    assert len(re.findall(r'custom_call_target="tpu_serve_paged_attention"', compiled)) == 2

    plan = alternating(tmp_path, layers, absent("v7x:2x2x1"))
    lowered = trace_step(plan, plan.stages[0], 16).lower(lowering_platforms=("tpu",)).as_text()
    assert (
        lowered.count('kernel_name = "paged_attention"') == 2 and lowered.count('kernel_name = "routed_experts"') == 1
    )

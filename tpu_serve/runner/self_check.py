"""Before any weight is loaded, each Pallas kernel meets its XLA reference on a random input of the model's widths."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from tpu_serve.backends.backend import Backend
from tpu_serve.checkpoint.dummy import random_weight
from tpu_serve.errors import ConfigError, first_line
from tpu_serve.layers.feed_forward import Moe
from tpu_serve.layers.routers import SoftmaxRouter
from tpu_serve.operands.ragged import RaggedBatch
from tpu_serve.operands.weight import FP8, Weight
from tpu_serve.ops.attention import paged_attention, plan_writes
from tpu_serve.ops.experts import routed_experts, softmax_top_k, sort_by_group
from tpu_serve.ops.matmul import grouped_matmul
from tpu_serve.ops.pool import from_rows, to_rows
from tpu_serve.pallas_kernels.tpu.paged_attention import BLOCK_TOKENS, CHUNK_TOKENS
from tpu_serve.runner.plan import Plan
from tpu_serve.sharding.mesh import AXIS, local_part, map_over, sharded
from tpu_serve.sharding.rules import ShardingRules

logger = logging.getLogger(__name__)

# A share of a value's size plus the typical size. Rounding to bfloat16 stays far below it; a wrong row or scale, above.
TOLERANCE = 0.1
# Rows in each group, for the smallest tiles and for the largest. Some span two tiles, and some rows belong to no group.
DECODE_SIZES, PREFILL_SIZES, SPARE_ROWS = (3, 0, 37, 1), (9, 0, 290, 1), 7
QUERY_COUNTS = (1, 1, 4, 150, 0)  # two decodes, a draft, a prompt's chunk, and an unused sequence
FAR_ELEMENTS = 2**32 + 2**28  # into a pool, where no 32-bit offset reaches
TABLES = {"table", "positions"}  # fields whose weights are only looked up

Errors = dict[str, Float[Array, ""]]  # by kernel


@dataclass(frozen=True)
class Trial:
    name: str
    run: Callable[[PRNGKeyArray], Errors]

    def compile(self, device: Any) -> jax.stages.Compiled:
        def seeded(seed: Array) -> Errors:
            return self.run(jax.random.key(seed, impl="rbg"))  # the hardware's generator compiles quickly

        mesh = Mesh(np.array([device]), (AXIS,))  # from which Pallas learns what card it lowers for
        return map_over(mesh, seeded, (sharded(mesh, (), jnp.int32),)).lower().compile()


def check_kernels(plan: Plan) -> None:
    every = trials(plan)
    run_trials(every, next(device for stage in plan.stages for device in stage.mesh.local_devices))
    if every:
        logger.info("The kernels match their references in all %d checks.", len(every))


def run_trials(every: Sequence[Trial], device: Any) -> None:
    cure = "start with --kernels xla, which is slower, and please report this"
    threads = ThreadPoolExecutor(os.cpu_count())
    try:
        programs = [threads.submit(trial.compile, device) for trial in every]
        wait(programs)
    finally:
        threads.shutdown(cancel_futures=True)  # after Ctrl-C
    for trial, program in zip(every, programs, strict=True):
        try:
            errors = jax.device_get(program.result()(np.int32(0)))
        except Exception as error:  # Pallas, Mosaic and XLA each raise their own kinds
            raise ConfigError(f"the check of {trial.name} failed ({first_line(error)}); {cure}") from error
        for kernel, worst in errors.items():
            if not worst <= TOLERANCE:
                raise ConfigError(
                    f"the Pallas kernel {kernel} is wrong on {device.device_kind}: in the check of {trial.name}, it is "
                    f"off the XLA reference by {worst:.2g}, where {TOLERANCE} is allowed; {cure}"
                )


def trials(plan: Plan) -> list[Trial]:
    """One for attention, one for each form of matrix, and on a GPU those for routing."""
    if not plan.backend.is_pallas:
        return []
    return [
        Trial("paged_attention" + " and write_kv" * (plan.backend.kernels == "pallas"), partial(_attention, plan)),
        *{trial.name: trial for trial in (*_matmuls(plan), *_mixtures(plan), *_routing(plan))}.values(),
    ]


def _matmuls(plan: Plan) -> Iterator[Trial]:
    parts = [stage.weights for stage in plan.stages]
    fused = [weight for moe in _fused(plan) for weight in (moe.gate_up, moe.down)]
    for path, stack in jax.tree.leaves_with_path(parts, is_leaf=lambda node: isinstance(node, Weight)):
        fields = {getattr(key, "name", None) for key in path}
        if isinstance(stack, Weight) and not fields & TABLES and not any(stack is weight for weight in fused):
            own = jax.tree.map(local_part, stack)
            gated, out_dtype = "gate_up" in fields, "float32" if fields & {"router", "head"} else plan.dtype
            for sizes, rows_per_group in _workloads(own.groups, plan.backend):
                name = f"grouped_matmul ({_form(own)}{', gated' * gated}, to {out_dtype}, {sum(sizes)} rows)"
                yield Trial(name, partial(_matmul, plan, own, sizes, rows_per_group, gated, out_dtype))


def _workloads(groups: int, backend: Backend) -> list[tuple[Sequence[int], int]]:
    """The groups' sizes, and the size that the tiles are chosen for."""
    few, many = (sizes[-groups:] if groups > 1 else (sum(sizes),) for sizes in (DECODE_SIZES, PREFILL_SIZES))
    prefill = (many, max(many) * 3 // 4)
    if backend.kernels == "triton":  # whose smallest tiles work differently from the others, in dense layers too
        return [(few, 1), prefill]
    return [(few, max(few) * 3 // 4), prefill] if groups > 1 else [prefill]


def _expert_layers(plan: Plan) -> list[Moe]:
    layers = [stack.feed_forward for stage in plan.stages for stack in stage.weights.blocks]
    return [layer for layer in layers if isinstance(layer, Moe)]


def _fused(plan: Plan) -> list[Moe]:
    return _expert_layers(plan) if plan.backend.kernels == "pallas" else []


def _routing(plan: Plan) -> Iterator[Trial]:
    for moe in _expert_layers(plan) if plan.backend.kernels == "triton" else []:
        groups, top_k = local_part(moe.gate_up.values).shape[1], moe.router.top_k
        yield Trial(f"sort_by_group ({top_k} of {groups})", partial(_sort, plan, groups, top_k))
        if isinstance(moe.router, SoftmaxRouter):
            yield Trial(f"softmax_top_k ({top_k} of {moe.experts})", partial(_choose, plan, moe.router, moe.experts))


def _mixtures(plan: Plan) -> Iterator[Trial]:
    for moe in _fused(plan):
        gate_up, down = jax.tree.map(local_part, (moe.gate_up, moe.down))
        for sizes in (DECODE_SIZES, PREFILL_SIZES):
            name = f"routed_experts ({_form(gate_up)}; {_form(down)}; {sum(sizes)} rows)"
            yield Trial(name, partial(_experts, plan, gate_up, down, sizes))


def _form(weight: Weight) -> str:
    traits = ", asymmetric" * (weight.zeros is not None) + ", W8A8" * weight.scheme.quantize_activations
    shape = f"{weight.groups} x {weight.inputs} x {weight.outputs}"
    return f"{shape} {weight.scheme.dtype}, {weight.blocks} block(s){traits}"


def _experts(plan: Plan, gate_up: Weight, down: Weight, sizes: Sequence[int], key: PRNGKeyArray) -> Errors:
    keys, groups, tokens = jax.random.split(key, 4), len(sizes), max(sizes) + SPARE_ROWS
    weights = [
        random_weight(k, like, 2, groups).replace(layer=jnp.int32(1))
        for k, like in zip(keys, (gate_up, down), strict=False)
    ]
    ranks = np.random.default_rng(0).permuted(np.tile(np.arange(tokens), (groups, 1)), axis=1).T
    chosen = jnp.array(np.where(ranks < sizes, np.arange(groups), groups))
    x = jax.random.normal(keys[2], (tokens, plan.family.hidden_size), plan.dtype)
    shares = jax.random.uniform(keys[3], chosen.shape)
    x, (gate_up, down), chosen, shares = jax.lax.optimization_barrier((x, weights, chosen, shares))
    got, want = (
        routed_experts(x, gate_up, down, chosen, shares, backend, rows_per_group=max(sizes) * 2 // 5)
        for backend in (plan.backend, replace(plan.backend, kernels="xla"))
    )
    return {"routed_experts": _error(got, want[:, : got.shape[1]], axis=1)}


def _sort(plan: Plan, groups: int, top_k: int, key: PRNGKeyArray) -> Errors:
    chosen = jax.random.randint(key, (plan.limits.tokens, top_k), 0, groups + 1)
    got, want = (sort_by_group(chosen, groups, each) for each in (plan.backend, replace(plan.backend, kernels="xla")))
    defined = (jnp.arange(chosen.size) < want[2].sum(), chosen < groups, jnp.array(True))
    differs = [((ours != theirs) & mask).any() for ours, theirs, mask in zip(got, want, defined, strict=True)]
    return {"sort_by_group": jnp.array(differs).sum(dtype=jnp.float32)}


def _choose(plan: Plan, router: SoftmaxRouter, experts: int, key: PRNGKeyArray) -> Errors:
    logits = jax.lax.optimization_barrier(jax.random.normal(key, (plan.limits.tokens, experts)))
    (shares, chosen), (want_shares, want_chosen) = (
        softmax_top_k(logits, router.top_k, backend, renormalize=router.renormalize)
        for backend in (plan.backend, replace(plan.backend, kernels="xla"))
    )
    return {"softmax_top_k": _error(shares, want_shares) + (chosen != want_chosen).any()}


def _matmul(
    plan: Plan, like: Weight, sizes: Sequence[int], rows_per_group: int, gated: bool, out_dtype: str, key: PRNGKeyArray
) -> Errors:
    layers, (for_weight, for_x) = min(like.layers, 2), jax.random.split(key)
    weight = random_weight(for_weight, like, layers, len(sizes)).replace(layer=jnp.int32(layers - 1))
    x = jax.random.normal(for_x, (sum(sizes) + SPARE_ROWS, like.inputs), plan.dtype)
    weight, x, in_groups = jax.lax.optimization_barrier((weight, x, jnp.array(sizes)))  # or both get their own copy
    options: Any = {"gated": gated, "out_dtype": out_dtype, "rows_per_group": rows_per_group}
    if gated and like.groups > 1:
        options["sources"] = jnp.array(np.random.default_rng(0).integers(len(x), size=len(x)))
    want = grouped_matmul(x, weight, in_groups, replace(plan.backend, kernels="xla"), **options)[: sum(sizes)]
    if plan.backend.kernels == "triton":  # which finds addresses in one of three ways, by the size of the stack
        weight, in_groups = _at_the_end(weight, like), jnp.pad(in_groups, (like.groups - len(sizes), 0))
    got = grouped_matmul(x, weight, in_groups, plan.backend, **options)[: sum(sizes)]
    return {"grouped_matmul": _error(got, want[:, : got.shape[1]])}


def _at_the_end(weight: Weight, like: Weight) -> Weight:
    before = [(like.layers - weight.layers, 0), (like.groups - weight.groups, 0), (0, 0), (0, 0)]
    stacks = jax.tree.map(lambda array: jnp.pad(array, before), weight.replace(layer=None))
    return stacks.replace(layer=jnp.int32(like.layers - 1))


def _attention(plan: Plan, key: PRNGKeyArray) -> Errors:
    family, stage, page_size = plan.family, plan.stages[0], plan.cache_size.block_size
    heads = family.heads(ShardingRules(stage.mesh.size, plan.backend.alignment, True))
    lengths = (BLOCK_TOKENS + 9, 1, CHUNK_TOKENS + 2, CHUNK_TOKENS + 190, 0)
    counts, tokens = [-(-length // page_size) for length in lengths], sum(QUERY_COUNTS) + 8
    pages, table = sum(counts), np.zeros((len(lengths), max(counts)), np.int32)
    table[np.arange(max(counts)) < np.c_[counts]] = np.random.default_rng(0).permutation(pages)
    batch = RaggedBatch(jnp.array(np.cumsum([0, *QUERY_COUNTS])), jnp.array(lengths), jnp.array(table))
    like: Any = local_part(stage.state.pool)
    keys = jax.random.split(key, 3)
    old = jax.random.normal(keys[0], (2, 2 * pages * page_size, heads.kv_heads, family.head_size))
    pool = to_rows(old[0], old[1], like).reshape(2, pages, page_size, -1)
    cache_scales = jnp.full((2, heads.kv_heads), 0.75) if plan.config.cached_dtype == FP8 else None
    queries = jax.random.normal(keys[1], (tokens, heads.kv_heads, heads.group, family.head_size), plan.dtype)
    new = jax.random.normal(keys[2], (2, tokens, heads.kv_heads, family.head_size), plan.dtype)
    queries, new, pool, batch = jax.lax.optimization_barrier((queries, new, pool, batch))

    def attend(backend: Backend, layers_before: int) -> tuple[Array, Array]:
        deep, layer = jnp.pad(pool, [(layers_before, 0), (0, 0), (0, 0), (0, 0)]), jnp.int32(layers_before + 1)
        writes, scale = plan_writes(batch, tokens, deep, backend), family.head_size**-0.5
        out, written = paged_attention(
            queries, new[0], new[1], deep, layer, batch, writes, backend, scale=scale, cache_scales=cache_scales
        )
        rows = written[layers_before:].reshape(-1, pool.shape[-1])
        return out[: sum(QUERY_COUNTS)], jnp.stack(from_rows(rows, heads.kv_heads, family.head_size))

    far = min(like.size, FAR_ELEMENTS) // pool[0].size if plan.backend.kernels == "triton" else 0
    (got, got_pool), (want, want_pool) = attend(plan.backend, far), attend(replace(plan.backend, kernels="xla"), 0)
    wrong_write = _error(got_pool, want_pool)
    return {"write_kv": wrong_write, "paged_attention": jnp.where(wrong_write <= TOLERANCE, _error(got, want), 0)}


def _error(got: Float[Array, "*shape"], want: Float[Array, "*shape"], axis: int | None = None) -> Float[Array, ""]:
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    errors = jnp.abs(got - want) / (jnp.abs(want) + jnp.sqrt(jnp.mean(want**2, axis, keepdims=True)) + 1e-30)
    return jnp.where(jnp.isnan(errors), jnp.inf, errors).max()

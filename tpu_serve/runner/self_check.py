"""Before any weight is loaded, each Pallas kernel meets its XLA reference on a small input of the model's widths."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import SingleDeviceSharding
from jaxtyping import Array, Float, PRNGKeyArray

from tpu_serve.checkpoint.dummy import random_weight
from tpu_serve.errors import ConfigError, first_line
from tpu_serve.ops.attention import paged_attention, plan_writes
from tpu_serve.ops.matmul import grouped_matmul
from tpu_serve.pallas_kernels.paged_attention import BLOCK_TOKENS
from tpu_serve.pallas_kernels.ragged import RaggedBatch
from tpu_serve.runner.plan import Plan
from tpu_serve.sharding.mesh import local_part
from tpu_serve.sharding.rules import Rules
from tpu_serve.weight import Weight

logger = logging.getLogger(__name__)

# A share of a value's size plus the typical size. Rounding to bfloat16 stays far below it; a wrong row or scale, above.
TOLERANCE = 0.1
# Rows in each group, for the smallest tiles and for the largest. Some span two tiles, and some rows belong to no group.
DECODE_SIZES, PREFILL_SIZES, SPARE_ROWS = (3, 0, 37, 1), (9, 0, 290, 1), 7
QUERY_COUNTS = (1, 1, 70, 0)  # two decodes, a prompt's chunk, and an unused sequence

Errors = dict[str, Float[Array, ""]]  # by kernel


@dataclass(frozen=True)
class Trial:
    name: str
    run: Callable[[PRNGKeyArray], Errors]

    def compile(self, device: Any) -> jax.stages.Compiled:
        def seeded(seed: Array) -> Errors:
            return self.run(jax.random.key(seed, impl="rbg"))  # the hardware's generator compiles quickly

        return jax.jit(seeded).lower(jax.ShapeDtypeStruct((), "int32", sharding=SingleDeviceSharding(device))).compile()


def check_kernels(plan: Plan) -> None:
    device = next(device for stage in plan.stages for device in stage.mesh.local_devices)
    cure = "start with --kernels xla, which is slower, and please report this"
    every = trials(plan)
    for trial in every:
        try:
            errors = jax.device_get(trial.compile(device)(jax.device_put(np.int32(0), device)))
        except Exception as error:  # Pallas, Mosaic and XLA each raise their own kinds
            raise ConfigError(f"the check of {trial.name} failed ({first_line(error)}); {cure}") from error
        for kernel, worst in errors.items():
            if not worst <= TOLERANCE:
                raise ConfigError(
                    f"the Pallas kernel {kernel} is wrong on {device.device_kind}: in the check of {trial.name}, it is "
                    f"off the XLA reference by {worst:.2g}, where {TOLERANCE} is allowed; {cure}"
                )
    if every:
        logger.info("The kernels match their references in all %d checks.", len(every))


def trials(plan: Plan) -> list[Trial]:
    """One for attention, and one for each form of matrix."""
    if plan.backend.kernels != "pallas":
        return []
    return [
        Trial("paged_attention and write_kv", partial(_attention, plan)),
        *{trial.name: trial for trial in _matmuls(plan)}.values(),
    ]


def _matmuls(plan: Plan) -> Iterator[Trial]:
    parts = [stage.weights for stage in plan.stages]
    for path, stack in jax.tree.leaves_with_path(parts, is_leaf=lambda node: isinstance(node, Weight)):
        if isinstance(stack, Weight) and not stack.scheme.outputs_first:  # else it is a table, and only looked up
            own, fields = jax.tree.map(local_part, stack), {getattr(key, "name", None) for key in path}
            gated, out_dtype = "gate_up" in fields, "float32" if fields & {"router", "head"} else plan.dtype
            traits = {"gated": gated, "asymmetric": own.zeros is not None, "W8A8": own.scheme.quantize_activations}
            form = [f"{own.groups} x {own.inputs} x {own.outputs} {own.scheme.dtype}", f"{own.blocks} block(s)"]
            form += [*(trait for trait, holds in traits.items() if holds), f"to {out_dtype}"]
            for sizes in (DECODE_SIZES, PREFILL_SIZES) if own.groups > 1 else ([sum(PREFILL_SIZES)],):
                name = f"grouped_matmul ({', '.join(form)}, {sum(sizes)} rows)"
                yield Trial(name, partial(_matmul, plan, own, sizes[-own.groups :], gated, out_dtype))


def _matmul(plan: Plan, like: Weight, sizes: Sequence[int], gated: bool, out_dtype: str, key: PRNGKeyArray) -> Errors:
    layers, (for_weight, for_x) = min(like.layers, 2), jax.random.split(key)
    weight = random_weight(for_weight, like, layers, len(sizes)).replace(layer=jnp.int32(layers - 1))
    x = jax.random.normal(for_x, (sum(sizes) + SPARE_ROWS, like.inputs), plan.dtype)
    weight, x, in_groups = jax.lax.optimization_barrier((weight, x, jnp.array(sizes)))  # or both get their own copy
    options: Any = {"gated": gated, "out_dtype": out_dtype, "rows_per_group": max(sizes) * 3 // 4}
    got, want = (
        grouped_matmul(x, weight, in_groups, backend, **options)[: sum(sizes)]
        for backend in (plan.backend, replace(plan.backend, kernels="xla"))
    )
    return {"grouped_matmul": _error(got, want[:, : got.shape[1]])}


def _attention(plan: Plan, key: PRNGKeyArray) -> Errors:
    family, stage, page_size = plan.family, plan.stages[0], plan.paging.page_size
    heads = family.heads(Rules(stage.mesh.size, plan.backend.alignment, True))
    lengths = (BLOCK_TOKENS + 9, 1, BLOCK_TOKENS + 30, 0)
    own_pages, tokens = -(-max(lengths) // page_size), sum(QUERY_COUNTS) + 8
    table = np.random.default_rng(0).permutation(len(lengths) * own_pages).reshape(len(lengths), -1)
    batch = RaggedBatch(jnp.array(np.cumsum([0, *QUERY_COUNTS])), jnp.array(lengths), jnp.array(table))
    like, keys = local_part(stage.state.pool), jax.random.split(key, 3)
    pool = jax.random.normal(keys[0], (2, table.size, *like.shape[2:]), like.dtype)
    queries = jax.random.normal(keys[1], (tokens, heads.kv_heads, heads.group, family.head_size), plan.dtype)
    new = jax.random.normal(keys[2], (2, tokens, heads.kv_heads, family.head_size), plan.dtype)
    queries, new, pool, batch = jax.lax.optimization_barrier((queries, new, pool, batch))

    def attend(kernels: Any) -> tuple[Array, Array]:
        backend = replace(plan.backend, kernels=kernels)
        writes, scale = plan_writes(batch, tokens, pool, backend), family.head_size**-0.5
        out, written = paged_attention(queries, new[0], new[1], pool, jnp.int32(1), batch, writes, backend, scale=scale)
        return out[: sum(QUERY_COUNTS)], written

    (got, got_pool), (want, want_pool) = attend("pallas"), attend("xla")
    wrong_write = _error(got_pool, want_pool)
    return {"write_kv": wrong_write, "paged_attention": jnp.where(wrong_write <= TOLERANCE, _error(got, want), 0)}


def _error(got: Float[Array, "*shape"], want: Float[Array, "*shape"]) -> Float[Array, ""]:
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    errors = jnp.abs(got - want) / (jnp.abs(want) + jnp.sqrt(jnp.mean(want**2)))
    return jnp.where(jnp.isnan(errors), jnp.inf, errors).max()

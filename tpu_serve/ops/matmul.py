"""The matmul of a dense layer, and the costs, descriptions and checks that it shares with the experts' matmuls."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, PRNGKeyArray

from tpu_serve.backends.backend import Backend, Implementation
from tpu_serve.backends.reference import REFERENCES
from tpu_serve.config import EngineConfig
from tpu_serve.operands.epilogue import IDENTITY, Epilogue
from tpu_serve.operands.weight import Weight
from tpu_serve.ops.operation import (
    Check,
    CheckSizes,
    Context,
    Cost,
    Errors,
    Kernel,
    Operation,
    Workload,
    relative_error,
)

# The checks' group sizes, for the smallest tiles and for the largest. One group is empty, and one spans two tiles.
DECODE_GROUPS, PREFILL_GROUPS = (3, 0, 37, 1), (9, 0, 290, 1)
PADDING_ROWS = 7
ROW_COPIES = 3  # the float32 copies of a matmul's rows that XLA may keep alive at once


class Matmul(Operation):
    weight: Weight
    label: str = struct.field(pytree_node=False)  # what the plan's report calls the layers that it belongs to
    epilogue: Epilogue = struct.field(pytree_node=False, default=IDENTITY)
    out_dtype: str | None = struct.field(pytree_node=False, default=None)  # by default, that of the input

    def __call__(self, x: Float[Array, "tokens inputs"], context: Context) -> Float[Array, "tokens outputs"]:
        return context.backend.grouped_matmul(
            x, self.weight, context.num_tokens, epilogue=self.epilogue, out_dtype=self.out_dtype
        )

    def cost(self, workload: Workload, backend: Backend, config: EngineConfig) -> Cost:
        return matmul_cost(self.weight, workload.tokens, backend)

    def kernels(self, backend: Backend, config: EngineConfig) -> Iterator[Kernel]:
        yield matmul_kernel(self.label, backend.implementation("grouped_matmul"), self.weight, config)

    def checks(self, backend: Backend, config: EngineConfig, sizes: CheckSizes) -> Iterator[Check]:
        return matmul_checks(self.weight, self.epilogue, config.activation_dtype, self.out_dtype, backend)


def matmul_cost(weight: Weight, tokens: float, backend: Backend, top_k: int = 1, experts: int = 1) -> Cost:
    """Returns the cost of one layer of a weight, if each token picks `top_k` of the `experts` evenly at random."""
    chance = top_k / experts
    size = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(weight)) / weight.layers
    flops = 2 * tokens * chance * weight.groups * weight.inputs * weight.outputs
    is_fast = weight.scheme.quantize_activations and backend.is_fast(weight.scheme.dtype)
    scratch = 4 * ROW_COPIES * tokens * top_k * max(weight.inputs, weight.outputs)
    return Cost(size * (1 - (1 - chance) ** tokens), flops / 2 if is_fast else flops, scratch)


def matmul_kernel(label: str, implementation: Implementation, weight: Weight, config: EngineConfig) -> Kernel:
    scheme, blocks = weight.scheme, f" in blocks of {weight.inputs // weight.blocks}" if weight.blocks > 1 else ""
    activations = scheme.dtype if scheme.quantize_activations else config.activation_dtype
    arithmetic = f"{scheme.dtype} weights{blocks} by {activations} activations"
    return Kernel(label, str(implementation), arithmetic, scheme.reason)


def format_of(weight: Weight) -> str:
    """Describes everything about a weight that changes the kernel that multiplies it."""
    traits = ", asymmetric" * (weight.zeros is not None) + ", W8A8" * weight.scheme.quantize_activations
    shape = f"{weight.groups} x {weight.inputs} x {weight.outputs}"
    return f"{shape} {weight.scheme.dtype}, {weight.blocks} block(s){traits}"


def matmul_checks(
    weight: Weight, epilogue: Epilogue, dtype: str, out_dtype: str | None, backend: Backend
) -> Iterator[Check]:
    """Yields a check with the tiles of a decode, and one with those of a prefill."""
    if backend.implementation("grouped_matmul").is_pallas:
        for sizes, is_decode in ((DECODE_GROUPS, True), (PREFILL_GROUPS, False)):
            groups = sizes[-weight.groups :] if weight.groups > 1 else (sum(sizes),)
            options: dict[str, Any] = {"epilogue": epilogue, "out_dtype": out_dtype or dtype}
            options["rows_per_group"] = 1 if is_decode else max(groups) * 3 // 4
            name = f"grouped_matmul ({format_of(weight)}, {epilogue.name} to {out_dtype or dtype}, {sum(groups)} rows)"
            yield Check(name, partial(_compare, weight, groups, dtype, options, backend))


def _compare(
    like: Weight, groups: Sequence[int], dtype: str, options: dict[str, Any], backend: Backend, key: PRNGKeyArray
) -> Errors:
    layers, rows, (weight_key, x_key) = min(like.layers, 2), sum(groups), jax.random.split(key)
    weight = like.randomized(weight_key, layers, len(groups)).replace(layer=jnp.int32(layers - 1))
    x = jax.random.normal(x_key, (rows + PADDING_ROWS, like.inputs), dtype)
    # Without the barrier, the kernel and the reference would each generate their own copy of the inputs.
    weight, x, sizes = jax.lax.optimization_barrier((weight, x, jnp.array(groups)))
    if like.groups > 1 and options["epilogue"] != IDENTITY:  # the experts' first matmul gathers its rows
        options = options | {"sources": jnp.array(np.random.default_rng(0).integers(len(x), size=len(x)))}
    want = backend.preferring(*REFERENCES).grouped_matmul(x, weight, sizes, **options)
    if backend.addresses_by_array_size:
        weight, sizes = _at_end_of_stack(weight, like), jnp.pad(sizes, (like.groups - len(groups), 0))
    return {"grouped_matmul": relative_error(backend.grouped_matmul(x, weight, sizes, **options)[:rows], want[:rows])}


def _at_end_of_stack(weight: Weight, like: Weight) -> Weight:
    """Pads a few matrices in front to the size of the real stack, so that they lie at its highest addresses."""
    before = [(like.layers - weight.layers, 0), (like.groups - weight.groups, 0), (0, 0), (0, 0)]
    stacks = jax.tree.map(lambda array: jnp.pad(array, before), weight.replace(layer=None))
    return stacks.replace(layer=jnp.int32(like.layers - 1))

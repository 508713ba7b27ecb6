"""The operations of a mixture of experts: picking each token's experts, and running them."""

from collections.abc import Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Float32, Int32, PRNGKeyArray

from tpu_serve.backends.backend import Backend
from tpu_serve.backends.reference import REFERENCES
from tpu_serve.config import EngineConfig
from tpu_serve.operands.epilogue import IDENTITY, Epilogue
from tpu_serve.operands.weight import Weight
from tpu_serve.ops import matmul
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
from tpu_serve.sharding.mesh import shard_offset

ExpertIds = Int32[Array, "tokens top_k"]
RoutingWeights = Float32[Array, "tokens top_k"]


class SoftmaxTopK(Operation):
    """Picks each token's most likely experts under a softmax of the router's logits."""

    num_experts: int = struct.field(pytree_node=False)
    top_k: int = struct.field(pytree_node=False)
    renormalize: bool = struct.field(pytree_node=False)  # the picked experts' weights are scaled to add up to 1

    def __call__(self, logits: Float32[Array, "tokens experts"], context: Context) -> tuple[RoutingWeights, ExpertIds]:
        return context.backend.softmax_top_k(logits, self.top_k, renormalize=self.renormalize)

    def checks(self, backend: Backend, config: EngineConfig, sizes: CheckSizes) -> Iterator[Check]:
        def compare(key: PRNGKeyArray) -> Errors:
            logits = jax.lax.optimization_barrier(jax.random.normal(key, (sizes.step_tokens, self.num_experts)))
            (weights, ids), (want_weights, want_ids) = (
                each.softmax_top_k(logits, self.top_k, renormalize=self.renormalize)
                for each in (backend, backend.preferring(*REFERENCES))
            )
            return {"softmax_top_k": relative_error(weights, want_weights) + (ids != want_ids).any()}

        if backend.implementation("softmax_top_k").is_pallas:
            yield Check(f"softmax_top_k ({self.top_k} of {self.num_experts})", compare)


class RoutedExperts(Operation):
    """This device's experts: some of them whole under expert parallelism, and otherwise a slice of each."""

    gate_up: Weight
    down: Weight
    num_experts: int = struct.field(pytree_node=False)  # on all devices together
    top_k: int = struct.field(pytree_node=False)
    epilogue: Epilogue = struct.field(pytree_node=False)

    def __call__(
        self, x: Float[Array, "tokens hidden"], expert_ids: ExpertIds, routing_weights: RoutingWeights, context: Context
    ) -> Float[Array, "tokens hidden"]:
        """Returns this device's part of the result, which still needs an all-reduce."""
        tokens, groups = len(x), self.gate_up.groups
        local_ids = expert_ids - shard_offset(groups) if groups < self.num_experts else expert_ids
        is_local = (local_ids >= 0) & (local_ids < groups) & (jnp.arange(tokens)[:, None] < context.num_tokens)
        return context.backend.routed_experts(
            x,
            self.gate_up,
            self.down,
            jnp.where(is_local, local_ids, groups),
            routing_weights,
            epilogue=self.epilogue,
            rows_per_group=max(tokens * self.top_k // self.num_experts, 1),
        )

    def cost(self, workload: Workload, backend: Backend, config: EngineConfig) -> Cost:
        return Cost.of_sequence(
            matmul.matmul_cost(weight, workload.tokens, backend, self.top_k, self.num_experts)
            for weight in (self.gate_up, self.down)
        )

    def kernels(self, backend: Backend, config: EngineConfig) -> Iterator[Kernel]:
        implementation = backend.implementation("routed_experts")
        if implementation.is_composite:
            implementation = backend.implementation("grouped_matmul")
        for weight in (self.gate_up, self.down):
            yield matmul.matmul_kernel("experts", implementation, weight, config)

    def checks(self, backend: Backend, config: EngineConfig, sizes: CheckSizes) -> Iterator[Check]:
        implementation, dtype = backend.implementation("routed_experts"), config.activation_dtype
        if implementation.is_pallas:
            formats = f"{matmul.format_of(self.gate_up)}; {self.epilogue.name}; {matmul.format_of(self.down)}"
            for groups in (matmul.DECODE_GROUPS, matmul.PREFILL_GROUPS):
                name = f"routed_experts ({formats}; {sum(groups)} rows)"
                yield Check(name, partial(self._compare_experts, groups, dtype, backend))
        if implementation.is_composite:
            yield from matmul.matmul_checks(self.gate_up, self.epilogue, dtype, None, backend)
            yield from matmul.matmul_checks(self.down, IDENTITY, dtype, None, backend)
            if backend.implementation("sort_by_group").is_pallas:
                name = f"sort_by_group ({self.top_k} of {self.gate_up.groups})"
                yield Check(name, partial(self._compare_sort, sizes.step_tokens, backend))

    def _compare_experts(self, sizes: Sequence[int], dtype: str, backend: Backend, key: PRNGKeyArray) -> Errors:
        keys, groups, tokens = jax.random.split(key, 4), len(sizes), max(sizes) + matmul.PADDING_ROWS
        gate_up = self.gate_up.randomized(keys[0], 2, groups).replace(layer=jnp.int32(1))
        down = self.down.randomized(keys[1], 2, groups).replace(layer=jnp.int32(1))
        ranks = np.random.default_rng(0).permuted(np.tile(np.arange(tokens), (groups, 1)), axis=1).T
        expert_ids = jnp.array(np.where(ranks < sizes, np.arange(groups), groups))  # expert i gets sizes[i] tokens
        x = jax.random.normal(keys[2], (tokens, down.outputs - down.padding), dtype)
        inputs = jax.lax.optimization_barrier((x, gate_up, down, expert_ids, jax.random.uniform(keys[3], ranks.shape)))
        got, want = (
            each.routed_experts(*inputs, epilogue=self.epilogue, rows_per_group=max(sizes) * 2 // 5)
            for each in (backend, backend.preferring(*REFERENCES))
        )
        return {"routed_experts": relative_error(got, want, axis=1)}

    def _compare_sort(self, tokens: int, backend: Backend, key: PRNGKeyArray) -> Errors:
        groups = self.gate_up.groups
        expert_ids = jax.random.randint(key, (tokens, self.top_k), 0, groups + 1)
        got, want = (each.sort_by_group(expert_ids, groups) for each in (backend, backend.preferring(*REFERENCES)))
        defined = (jnp.arange(expert_ids.size) < want[2].sum(), expert_ids < groups, jnp.array(True))
        differs = [((a != b) & mask).any() for a, b, mask in zip(got, want, defined, strict=True)]
        return {"sort_by_group": jnp.array(differs).sum(dtype=jnp.float32)}

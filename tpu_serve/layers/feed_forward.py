"""The gated feed-forward layer, dense or as a mixture of experts."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int32

from tpu_serve.layers.context import Context
from tpu_serve.layers.routers import Router
from tpu_serve.operands.weight import Weight
from tpu_serve.ops.experts import routed_experts
from tpu_serve.sharding.mesh import all_reduce, first_local

Chosen = Int32[Array, "tokens top_k"]


class Mlp(struct.PyTreeNode):
    gate_up: Weight
    down: Weight

    def __call__(
        self, x: Float[Array, "tokens hidden"], context: Context
    ) -> tuple[Float[Array, "tokens hidden"], None]:
        return all_reduce(self.own_part(x, context)), None

    def own_part(self, x: Float[Array, "tokens hidden"], context: Context) -> Float[Array, "tokens hidden"]:
        return context.linear(context.linear(x, self.gate_up, gated=True), self.down)


class Moe(struct.PyTreeNode):
    """Each device computes its own experts, or its slice of all, for every token. One sum follows: no all-to-all."""

    router: Router
    gate_up: Weight
    down: Weight
    shared: Mlp | None  # for every token
    experts: int = struct.field(pytree_node=False)

    def __call__(
        self, x: Float[Array, "tokens hidden"], context: Context
    ) -> tuple[Float[Array, "tokens hidden"], Chosen]:
        shares, chosen = self.router(x, context)
        tokens, top_k = chosen.shape
        groups = self.gate_up.groups
        group = chosen - first_local(groups) if groups < self.experts else chosen
        ours = (group >= 0) & (group < groups) & (jnp.arange(tokens)[:, None] < context.batch.token_count)
        group, expected = jnp.where(ours, group, groups), max(tokens * top_k // self.experts, 1)
        routed = routed_experts(x, self.gate_up, self.down, group, shares, context.backend, rows_per_group=expected)
        return all_reduce(
            (routed + self.shared.own_part(x, context) if self.shared else routed).astype(x.dtype)
        ), chosen

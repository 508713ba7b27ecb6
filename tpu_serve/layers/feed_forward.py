"""The gated feed-forward layer, dense or as a mixture of experts."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from tpu_serve.layers.context import Context
from tpu_serve.layers.routers import Router
from tpu_serve.ops.matmul import grouped_matmul
from tpu_serve.sharding.mesh import all_sum, first_local
from tpu_serve.weight import Weight


class Mlp(struct.PyTreeNode):
    gate_up: Weight
    down: Weight

    def __call__(self, x: Float[Array, "tokens hidden"], context: Context) -> Float[Array, "tokens hidden"]:
        return all_sum(self.own_part(x, context))

    def own_part(self, x: Float[Array, "tokens hidden"], context: Context) -> Float[Array, "tokens hidden"]:
        return context.linear(context.linear(x, self.gate_up, gated=True), self.down)


class Moe(struct.PyTreeNode):
    """Each device computes its own experts, or its slice of all, for every token. One sum follows: no all-to-all."""

    router: Router
    gate_up: Weight
    down: Weight
    shared: Mlp | None  # for every token
    experts: int = struct.field(pytree_node=False)

    def __call__(self, x: Float[Array, "tokens hidden"], context: Context) -> Float[Array, "tokens hidden"]:
        shares, chosen = self.router(x, context)
        tokens, top_k = chosen.shape
        groups = self.gate_up.groups
        group = chosen - first_local(groups) if groups < self.experts else chosen
        ours = (group >= 0) & (group < groups) & (jnp.arange(tokens)[:, None] < context.batch.token_count)
        group = jnp.where(ours, group, groups).ravel()  # the rest sort last, where no expert takes them

        order = jnp.argsort(group)
        sizes = (group[:, None] == jnp.arange(groups)).sum(0)
        expected = max(tokens * top_k // self.experts, 1)
        rows = x[order // top_k]
        rows = grouped_matmul(rows, self.gate_up, sizes, context.backend, gated=True, rows_per_group=expected)
        rows = grouped_matmul(rows, self.down, sizes, context.backend, rows_per_group=expected)

        # With the choices outermost, their sum adds whole tiles.
        rows = jnp.where(ours.T[..., None], rows[jnp.argsort(order).reshape(tokens, top_k).T], 0)
        routed = (rows * shares.T[..., None]).sum(0)
        return all_sum((routed + self.shared.own_part(x, context) if self.shared else routed).astype(x.dtype))

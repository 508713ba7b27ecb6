"""The gated feed-forward layer, dense or as a mixture of experts."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from tpu_serve.layers.context import Context
from tpu_serve.ops.matmul import grouped_matmul
from tpu_serve.sharding.mesh import all_sum, first_local
from tpu_serve.weight import Weight


class Mlp(struct.PyTreeNode):
    gate_up: Weight
    down: Weight

    def __call__(self, x: Float[Array, "tokens hidden"], context: Context) -> Float[Array, "tokens hidden"]:
        return all_sum(context.linear(context.linear(x, self.gate_up, gated=True), self.down))


class SoftmaxRouter(struct.PyTreeNode):
    weight: Weight
    top_k: int = struct.field(pytree_node=False)
    renormalize: bool = struct.field(pytree_node=False)

    def __call__(
        self, x: Float[Array, "tokens hidden"], context: Context
    ) -> tuple[Float32[Array, "tokens top_k"], Int32[Array, "tokens top_k"]]:
        logits = context.linear(x, self.weight, out_dtype=jnp.float32)
        best, experts = lax.top_k(logits, self.top_k)
        return jnp.exp(best - jax.nn.logsumexp(best if self.renormalize else logits, axis=1, keepdims=True)), experts


class Moe(struct.PyTreeNode):
    """Each device computes its own experts, or its slice of all, for every token. One sum follows: no all-to-all."""

    router: SoftmaxRouter
    gate_up: Weight
    down: Weight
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
        return all_sum((rows * shares.T[..., None]).sum(0).astype(x.dtype))

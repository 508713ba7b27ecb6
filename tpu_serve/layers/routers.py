"""Routers choose each token's experts, and each one's share of the result."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from tpu_serve.layers.context import Context
from tpu_serve.operands.weight import Weight
from tpu_serve.ops.experts import softmax_top_k

Routes = tuple[Float32[Array, "tokens top_k"], Int32[Array, "tokens top_k"]]


class SoftmaxRouter(struct.PyTreeNode):
    weight: Weight
    top_k: int = struct.field(pytree_node=False)
    renormalize: bool = struct.field(pytree_node=False)

    def __call__(self, x: Float[Array, "tokens hidden"], context: Context) -> Routes:
        logits = context.linear(x, self.weight, out_dtype=jnp.float32)
        return softmax_top_k(logits, self.top_k, context.backend, renormalize=self.renormalize)


class SigmoidRouter(struct.PyTreeNode):
    """Experts come from the best few groups, each judged by its best two. The bias selects, but does not weigh."""

    weight: Weight
    bias: Float32[Array, "*layers experts"]
    top_k: int = struct.field(pytree_node=False)
    groups: int = struct.field(pytree_node=False)
    top_groups: int = struct.field(pytree_node=False)
    renormalize: bool = struct.field(pytree_node=False)
    multiplier: float = struct.field(pytree_node=False)

    def __call__(self, x: Float[Array, "tokens hidden"], context: Context) -> Routes:
        scores = jax.nn.sigmoid(context.linear(x, self.weight, out_dtype=jnp.float32))
        merit = scores + self.bias
        if self.top_groups < self.groups:
            grouped = merit.reshape(len(x), self.groups, -1)
            _, best = lax.top_k(lax.top_k(grouped, 2)[0].sum(2), self.top_groups)
            kept = (best[:, :, None] == jnp.arange(self.groups)).any(1)
            merit = jnp.where(kept[:, :, None], grouped, -jnp.inf).reshape(merit.shape)
        _, experts = lax.top_k(merit, self.top_k)
        shares = jnp.where(experts[:, :, None] == jnp.arange(scores.shape[1]), scores[:, None], 0).sum(2)
        if self.renormalize:
            shares /= shares.sum(1, keepdims=True) + 1e-20
        return shares * self.multiplier, experts


Router = SoftmaxRouter | SigmoidRouter

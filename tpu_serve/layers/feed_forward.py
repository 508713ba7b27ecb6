"""The gated feed-forward layer, either dense or a mixture of experts with its router."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Float32

from tpu_serve.ops.experts import ExpertIds, RoutedExperts, RoutingWeights, SoftmaxTopK
from tpu_serve.ops.matmul import Matmul
from tpu_serve.ops.operation import Context
from tpu_serve.sharding.mesh import all_reduce

Hidden = Float[Array, "tokens hidden"]


class Mlp(struct.PyTreeNode):
    gate_up: Matmul
    down: Matmul

    @property
    def experts_per_token(self) -> int:
        return 0

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, None]:
        return all_reduce(self.partial_output(x, context)), None

    def partial_output(self, x: Hidden, context: Context) -> Hidden:
        """Returns this device's part of the result, before the all-reduce."""
        return self.down(self.gate_up(x, context), context)


class SoftmaxRouter(struct.PyTreeNode):
    logits: Matmul
    pick: SoftmaxTopK

    def __call__(self, x: Hidden, context: Context) -> tuple[RoutingWeights, ExpertIds]:
        return self.pick(self.logits(x, context), context)


class SigmoidRouter(struct.PyTreeNode):
    """Grouped top-k routing with sigmoid scores, as in DeepSeek-V3 and GLM-4.5.

    A token's experts come from its best `top_groups` groups, and a group's score is that of its best two experts. The
    bias affects which experts are picked, but not their routing weights.
    """

    logits: Matmul
    bias: Float32[Array, "*layers experts"]
    top_k: int = struct.field(pytree_node=False)
    groups: int = struct.field(pytree_node=False)
    top_groups: int = struct.field(pytree_node=False)
    renormalize: bool = struct.field(pytree_node=False)
    multiplier: float = struct.field(pytree_node=False)

    def __call__(self, x: Hidden, context: Context) -> tuple[RoutingWeights, ExpertIds]:
        scores = jax.nn.sigmoid(self.logits(x, context))
        biased = scores + self.bias
        if self.top_groups < self.groups:
            grouped = biased.reshape(len(x), self.groups, -1)
            _, best = lax.top_k(lax.top_k(grouped, 2)[0].sum(2), self.top_groups)
            kept = (best[:, :, None] == jnp.arange(self.groups)).any(1)
            biased = jnp.where(kept[:, :, None], grouped, -jnp.inf).reshape(biased.shape)
        _, expert_ids = lax.top_k(biased, self.top_k)
        routing_weights = jnp.where(expert_ids[:, :, None] == jnp.arange(scores.shape[1]), scores[:, None], 0).sum(2)
        if self.renormalize:
            routing_weights /= routing_weights.sum(1, keepdims=True) + 1e-20
        return routing_weights * self.multiplier, expert_ids


Router = SoftmaxRouter | SigmoidRouter


class Moe(struct.PyTreeNode):
    """Every device has all tokens and runs its own experts on them, so one all-reduce follows, and no all-to-all."""

    router: Router
    experts: RoutedExperts
    shared_experts: Mlp | None = None

    @property
    def experts_per_token(self) -> int:
        return self.experts.top_k

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, ExpertIds]:
        routing_weights, expert_ids = self.router(x, context)
        y = self.experts(x, expert_ids, routing_weights, context)
        if self.shared_experts:
            y += self.shared_experts.partial_output(x, context)
        return all_reduce(y.astype(x.dtype)), expert_ids

"""`MoeFamily`, the base of the mixture-of-experts models."""

from collections.abc import Sequence
from typing import Self

from pydantic import AliasChoices, Field, model_validator

from tpu_serve.layers.feed_forward import Moe, Router, SoftmaxRouter
from tpu_serve.models.family import Family
from tpu_serve.models.weight_specs import TensorRef, matrix, projection
from tpu_serve.operands.epilogue import SWIGLU
from tpu_serve.ops.experts import RoutedExperts, SoftmaxTopK
from tpu_serve.ops.matmul import Matmul
from tpu_serve.sharding.rules import ShardingRules, replicated
from tpu_serve.validation import SmallCount


class MoeFamily(Family):
    num_experts: SmallCount = Field(
        validation_alias=AliasChoices("num_experts", "num_local_experts", "n_routed_experts")
    )
    num_experts_per_tok: SmallCount

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok exceeds the number of experts")
        return self

    def router_logits(self, *names: str) -> Matmul:
        experts, hidden = replicated(self.num_experts), replicated(self.hidden_size)
        return Matmul(matrix([projection(experts, *names)], hidden, role="sensitive"), "router", out_dtype="float32")

    def router(self, *names: str, renormalize: bool) -> SoftmaxRouter:
        pick = SoftmaxTopK(self.num_experts, self.num_experts_per_tok, renormalize)
        return SoftmaxRouter(self.router_logits(*names), pick)

    def moe(
        self,
        rules: ShardingRules,
        modules: Sequence[str],
        width: int,
        router: Router,
        *,
        per_expert: Sequence[str] = (),
        fused: Sequence[str] = (),
    ) -> Moe:
        """Declares an MoE layer, whose experts a checkpoint may store one by one or fused, under any of `modules`.

        transformers' usual names are always tried. A family that has others gives them: `per_expert` names an expert's
        gate, up and down projections, and `fused` names the gate_up and down tensors of all experts.
        """
        experts, inner = rules.experts(self.num_experts, width)
        hidden = replicated(self.hidden_size)

        def refs(index: int) -> list[TensorRef]:
            """Lists where the gate (0), up (1) or down (2) projection may be stored."""
            single = [names[index] for names in (per_expert, ("gate_proj", "up_proj", "down_proj")) if names]
            joined = [names[index // 2] for names in (fused, ("experts.gate_up_proj", "experts.down_proj")) if names]
            part = (index, 2) if index < 2 else (0, 1)
            return [
                *(TensorRef(f"{module}.experts.{{expert}}.{name}.weight") for module in modules for name in single),
                *(TensorRef(f"{module}.{name}", *part) for module in modules for name in joined),
            ]

        gate_up = matrix([projection(inner, *refs(0)), projection(inner, *refs(1))], hidden, experts)
        down = matrix([projection(hidden, *refs(2))], inner, experts)
        return Moe(router, RoutedExperts(gate_up, down, self.num_experts, self.num_experts_per_tok, SWIGLU))

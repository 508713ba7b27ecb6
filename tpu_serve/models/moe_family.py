"""What the families with experts have in common."""

from collections.abc import Sequence
from typing import Any, Self

from pydantic import AliasChoices, Field, model_validator

from tpu_serve.layers.feed_forward import Moe
from tpu_serve.layers.routers import Router, SoftmaxRouter
from tpu_serve.models.family import Family
from tpu_serve.models.weight_specs import TensorRef, matrix, projection
from tpu_serve.sharding.rules import ShardingRules, whole
from tpu_serve.validation import Few


class MoeFamily(Family):
    num_experts: Few = Field(validation_alias=AliasChoices("num_experts", "num_local_experts", "n_routed_experts"))
    num_experts_per_tok: Few

    @property
    def rows_per_token(self) -> int:
        return self.num_experts_per_tok

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok exceeds the number of experts")
        return self

    def router_weight(self, *names: str) -> Any:
        return matrix([projection(whole(self.num_experts), *names)], whole(self.hidden_size), role="sensitive")

    def router(self, *names: str, renormalize: bool) -> SoftmaxRouter:
        return SoftmaxRouter(self.router_weight(*names), self.num_experts_per_tok, renormalize)

    def moe(
        self,
        rules: ShardingRules,
        modules: Sequence[str],
        width: int,
        router: Router,
        *,
        each: Sequence[str] = (),
        fused: Sequence[str] = (),
    ) -> Moe:
        """Beside the usual names, a family may have its own: for `each` expert's gate, up and down, or all `fused`."""
        experts, inner = rules.experts(self.num_experts, width)
        hidden = whole(self.hidden_size)

        def places(index: int) -> list[TensorRef]:
            single = [names[index] for names in (each, ("gate_proj", "up_proj", "down_proj")) if names]
            joined = [names[index // 2] for names in (fused, ("experts.gate_up_proj", "experts.down_proj")) if names]
            part = (index, 2) if index < 2 else (0, 1)
            return [
                *(TensorRef(f"{module}.experts.{{expert}}.{name}.weight") for module in modules for name in single),
                *(TensorRef(f"{module}.{name}", *part) for module in modules for name in joined),
            ]

        gate_up = matrix([projection(inner, *places(0)), projection(inner, *places(1))], hidden, experts)
        return Moe(router, gate_up, matrix([projection(hidden, *places(2))], inner, experts), None, self.num_experts)

"""GLM-4.5: a few dense layers, then MoE layers with shared experts and a sigmoid router. RoPE is partial."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from tpu_serve.layers.decoder import Decoder, DecoderLayer
from tpu_serve.layers.feed_forward import Moe, SigmoidRouter
from tpu_serve.models.moe_family import MoeFamily
from tpu_serve.models.weight_specs import projection, vector
from tpu_serve.sharding.rules import ShardingRules, replicated
from tpu_serve.validation import Count, Integer, Positive, Width

Natural = Annotated[Integer, Field(ge=0)]


class Glm4Moe(MoeFamily):
    model_type = "glm4_moe"
    rope_defaults: ClassVar = {"partial_rotary_factor": 0.5}

    moe_intermediate_size: Width
    n_shared_experts: Annotated[Natural, Field(le=64)]
    first_k_dense_replace: Natural
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: Positive = 1.0
    norm_topk_prob: bool = True
    use_qk_norm: bool = False
    rms_norm_eps: Positive = 1e-5
    num_nextn_predict_layers: Annotated[Natural, Field(le=64)] = 1

    @property
    def unused(self) -> dict[str, str]:
        extra = range(self.num_hidden_layers, self.num_hidden_layers + self.num_nextn_predict_layers)
        return {rf"^model\.layers\.{index}\.": "generation does not use the prediction layers" for index in extra}

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        size, uneven = divmod(self.num_experts, self.n_group)
        if uneven or self.topk_group > self.n_group or size < 2 or size * self.topk_group < self.num_experts_per_tok:
            raise ValueError("n_group and topk_group do not suit the number of experts")
        return self

    def declare(self, rules: ShardingRules) -> Decoder:
        return self.decoder(rules, [self._layer(rules, layer, index) for index, layer in enumerate(self.layers)])

    def _layer(self, rules: ShardingRules, layer: str, index: int) -> DecoderLayer:
        feed_forward = (self.mlp if index < self.first_k_dense_replace else self._moe)(rules, f"{layer}.mlp")
        return self.layer(rules, layer, feed_forward, qk_norm=self.use_qk_norm, output_bias=False)

    def _moe(self, rules: ShardingRules, module: str) -> Moe:
        router = SigmoidRouter(
            self.router_logits(f"{module}.gate.weight"),
            vector(projection(replicated(self.num_experts), f"{module}.gate.e_score_correction_bias")),
            top_k=self.num_experts_per_tok,
            groups=self.n_group,
            top_groups=self.topk_group,
            renormalize=self.norm_topk_prob,
            multiplier=self.routed_scaling_factor,
        )
        width = self.moe_intermediate_size * self.n_shared_experts
        shared = self.mlp(rules, f"{module}.shared_experts", width, "shared experts") if width else None
        return self.moe(rules, [module], self.moe_intermediate_size, router).replace(shared_experts=shared)

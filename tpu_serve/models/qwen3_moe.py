"""Qwen3-MoE: norms on queries and keys, and experts in every layer that the config does not keep dense."""

from typing import Literal

from tpu_serve.layers.decoder import Decoder
from tpu_serve.layers.feed_forward import Mlp, Moe
from tpu_serve.models.moe_family import MoeFamily
from tpu_serve.sharding.rules import ShardingRules
from tpu_serve.validation import Count, Width


class Qwen3Moe(MoeFamily):
    model_type = "qwen3_moe"

    moe_intermediate_size: Width
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None
    use_sliding_window: Literal[False] = False

    def declare(self, rules: ShardingRules) -> Decoder:
        layers = [
            self.layer(rules, layer, self._feed_forward(rules, f"{layer}.mlp", index), qk_norm=True)
            for index, layer in enumerate(self.layers)
        ]
        return self.decoder(rules, layers)

    def _feed_forward(self, rules: ShardingRules, module: str, index: int) -> Mlp | Moe:
        if index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step:
            return self.mlp(rules, module)
        router = self.router(f"{module}.gate.weight", renormalize=self.norm_topk_prob)
        return self.moe(rules, [module], self.moe_intermediate_size, router)

"""Granite MoE: experts in every layer, with multipliers on the embedding, attention, residuals and logits."""

from tpu_serve.layers.decoder import Decoder, DecoderLayer
from tpu_serve.models.moe_family import MoeFamily
from tpu_serve.sharding.rules import ShardingRules
from tpu_serve.validation import Positive, Real


class GraniteMoe(MoeFamily):
    model_type = "granitemoe"

    embedding_multiplier: Real = 1.0
    attention_multiplier: Real = 1.0
    residual_multiplier: Real = 1.0
    logits_scaling: Positive = 1.0

    def declare(self, rules: ShardingRules) -> Decoder:
        layers = [self._layer(rules, layer) for layer in self.layers]
        return self.decoder(
            rules, layers, embedding_multiplier=self.embedding_multiplier, logits_divisor=self.logits_scaling
        )

    def _layer(self, rules: ShardingRules, layer: str) -> DecoderLayer:
        module = f"{layer}.block_sparse_moe"
        router = self.router(f"{module}.router.layer.weight", f"{module}.router.weight", renormalize=True)
        fused = ("input_linear.weight", "output_linear.weight")
        moe = self.moe(rules, [module], self.intermediate_size, router, fused=fused)
        declared = self.layer(rules, layer, moe, scale=self.attention_multiplier)
        return declared.replace(residual_multiplier=self.residual_multiplier)

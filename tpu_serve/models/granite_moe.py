"""Granite MoE: experts in every layer, and a multiplier each on the embedding, attention, residuals and logits."""

from tpu_serve.layers.decoder import Block, Decoder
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
        blocks = [self._block(rules, layer) for layer in self.layers]
        return self.decoder(
            rules, blocks, embedding_multiplier=self.embedding_multiplier, logits_divisor=self.logits_scaling
        )

    def _block(self, rules: ShardingRules, layer: str) -> Block:
        module = f"{layer}.block_sparse_moe"
        router = self.router(f"{module}.router.layer.weight", f"{module}.router.weight", renormalize=True)
        fused = ("input_linear.weight", "output_linear.weight")
        moe = self.moe(rules, [module], self.intermediate_size, router, fused=fused)
        block = self.block(rules, layer, moe, scale=self.attention_multiplier)
        return block.replace(residual_multiplier=self.residual_multiplier)

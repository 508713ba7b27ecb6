"""Granite MoE: experts in every layer, and a multiplier each on the embedding, attention, residuals and logits."""

from tpu_serve.layers.decoder import Block, Decoder
from tpu_serve.models.family import Family, Positive
from tpu_serve.sharding.rules import Rules
from tpu_serve.validation import Count, Real


class GraniteMoe(Family):
    intermediate_size: Count
    embedding_multiplier: Real = 1.0
    attention_multiplier: Real = 1.0
    residual_multiplier: Real = 1.0
    logits_scaling: Positive = 1.0

    def declare(self, rules: Rules) -> Decoder:
        blocks = [self._block(rules, f"model.layers.{index}") for index in range(self.num_hidden_layers)]
        return self.decoder(
            rules, blocks, embedding_multiplier=self.embedding_multiplier, logits_divisor=self.logits_scaling
        )

    def _block(self, rules: Rules, layer: str) -> Block:
        moe = f"{layer}.block_sparse_moe"
        router = self.router(f"{moe}.router.layer.weight", f"{moe}.router.weight", renormalize=True)
        return Block(
            self.norm(f"{layer}.input_layernorm"),
            self.attention(rules, f"{layer}.self_attn", scale=self.attention_multiplier),
            self.norm(f"{layer}.post_attention_layernorm"),
            self.moe(rules, moe, self.intermediate_size, router, [("input_linear.weight", "output_linear.weight")]),
            self.residual_multiplier,
        )

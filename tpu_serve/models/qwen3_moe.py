"""Qwen3-MoE: norms on queries and keys, and experts in all layers but those that the config keeps dense."""

from typing import Literal

from tpu_serve.layers.decoder import Block, Decoder
from tpu_serve.layers.feed_forward import Mlp, Moe
from tpu_serve.models.family import Family
from tpu_serve.sharding.rules import Rules
from tpu_serve.validation import Count


class Qwen3Moe(Family):
    intermediate_size: Count
    moe_intermediate_size: Count
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None
    use_sliding_window: Literal[False] = False

    def declare(self, rules: Rules) -> Decoder:
        return self.decoder(rules, [self._block(rules, index) for index in range(self.num_hidden_layers)])

    def _block(self, rules: Rules, index: int) -> Block:
        layer = f"model.layers.{index}"
        return Block(
            self.norm(f"{layer}.input_layernorm"),
            self.attention(rules, f"{layer}.self_attn", scale=self.head_size**-0.5, qk_norm=True),
            self.norm(f"{layer}.post_attention_layernorm"),
            self._feed_forward(rules, f"{layer}.mlp", index),
        )

    def _feed_forward(self, rules: Rules, module: str, index: int) -> Mlp | Moe:
        if index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step:
            return self.mlp(rules, module, self.intermediate_size)
        router = self.router(f"{module}.gate.weight", renormalize=self.norm_topk_prob)
        return self.moe(rules, module, self.moe_intermediate_size, router)

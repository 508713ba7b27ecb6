"""Mixtral: experts in every layer, published as w1, w3 and w2."""

from tpu_serve.layers.decoder import Decoder, DecoderLayer
from tpu_serve.models.moe_family import MoeFamily
from tpu_serve.sharding.rules import ShardingRules
from tpu_serve.validation import Count, Positive


class Mixtral(MoeFamily):
    model_type = "mixtral"

    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None

    @property
    def context_length(self) -> int:
        """The context is limited to the sliding window, within which attention is full."""
        return min(super().context_length, self.sliding_window or super().context_length)

    def declare(self, rules: ShardingRules) -> Decoder:
        return self.decoder(rules, [self._layer(rules, layer) for layer in self.layers])

    def _layer(self, rules: ShardingRules, layer: str) -> DecoderLayer:
        modules = [f"{layer}.block_sparse_moe", f"{layer}.mlp"]  # transformers 5 uses the second name
        router = self.router(*(f"{module}.gate.weight" for module in modules), renormalize=True)
        return self.layer(
            rules, layer, self.moe(rules, modules, self.intermediate_size, router, per_expert=("w1", "w3", "w2"))
        )

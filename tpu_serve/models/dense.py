"""Llama, Qwen2 and Qwen3, which differ only in their attention's biases and norms."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from tpu_serve.layers.decoder import Decoder
from tpu_serve.models.family import Family
from tpu_serve.sharding.rules import ShardingRules
from tpu_serve.validation import SmallCount


class _Dense(Family):
    attention_options: ClassVar[Mapping[str, Any]] = {}

    def declare(self, rules: ShardingRules) -> Decoder:
        options = self.attention_options
        layers = [self.layer(rules, layer, self.mlp(rules, f"{layer}.mlp"), **options) for layer in self.layers]
        return self.decoder(rules, layers)


class Llama(_Dense):
    model_type = "llama"
    rope_defaults: ClassVar = {"rope_theta": 1e4}  # Llama 2's configs predate the field

    mlp_bias: Literal[False] = False


class Qwen2(_Dense):
    model_type = "qwen2"
    attention_options: ClassVar = {"output_bias": False}

    use_sliding_window: Literal[False] = False

    @classmethod
    def settings(cls, config: dict[str, Any]) -> dict[str, Any]:
        return config | {"attention_bias": True}


class Qwen3(_Dense):
    model_type = "qwen3"
    attention_options: ClassVar = {"qk_norm": True}

    head_dim: SmallCount = 128
    use_sliding_window: Literal[False] = False

"""Parses the config of NVIDIA's ModelOpt. Only its FP8 algorithms are supported."""

import fnmatch
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tpu_serve.checkpoint.formats.compressed_tensors import QuantizationArgs
from tpu_serve.checkpoint.formats.config_keys import MethodConfig, key_set
from tpu_serve.checkpoint.formats.encoding import Encoding, ModuleGroup, Quantization
from tpu_serve.operands.weight import FP8
from tpu_serve.validation import Count


class ModelOpt(MethodConfig):
    """The config of `quant_method: modelopt`, whose FP8 tensors are stored as the fp8 method stores them."""

    ignored_keys = key_set("quant_method producer kv_cache_quantized_layers kv_cache_schema_version")
    aliases: ClassVar = {"ignore": "exclude_modules"}

    # None means that only the KV cache is quantized.
    quant_algo: Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"] | None = None
    group_size: Count = 128
    has_zero_point: Literal[False] = False
    exclude_modules: list[str] = Field(default_factory=list)
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: QuantizationArgs | str | None = None
    config_groups: dict[str, Any] | None = None  # these only restate quant_algo

    @classmethod
    def resolve_aliases(cls, section: Mapping[str, Any]) -> dict[str, Any]:
        """Also lifts the keys out of `quantization`, where hf_quant_config.json nests them."""
        inner = section.get("quantization")
        if isinstance(inner, dict):
            section = {key: value for key, value in section.items() if key != "quantization"} | inner
        return super().resolve_aliases(section)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.config_groups and not self.quant_algo:
            raise ValueError("it has config_groups, but quant_algo is missing")
        return self

    def quantization(self) -> Quantization:
        encodings = {
            "FP8": Encoding(FP8, (None, None), meant_for_8bit_activations=True),
            "FP8_PER_CHANNEL_PER_TOKEN": Encoding(FP8, (1, None), meant_for_8bit_activations=True),
            "FP8_PB_WO": Encoding(FP8, (self.group_size, self.group_size)),
        }
        groups = [ModuleGroup([encodings[self.quant_algo]])] if self.quant_algo else []
        ignore = [fnmatch.translate(name) for name in self.exclude_modules]
        cache = self.kv_cache_quant_algo or self.kv_cache_scheme
        return Quantization(groups, ignore, str(cache or "FP8"), set(self.unknown_keys()))

"""NVIDIA's ModelOpt. Its FP8 algorithms store what the fp8 method does; the others are refused."""

import fnmatch
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tpu_serve.checkpoint.formats.compressed_tensors import Numbers
from tpu_serve.checkpoint.formats.encoding import Encoding, Group, Layout, Quantization
from tpu_serve.checkpoint.formats.keys import Method, words
from tpu_serve.operands.weight import FP8
from tpu_serve.validation import Count


class ModelOpt(Method):
    harmless = words("quant_method producer kv_cache_quantized_layers kv_cache_schema_version")
    spellings: ClassVar = {"ignore": "exclude_modules"}

    quant_algo: Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"] | None = None  # None is for the cache only
    group_size: Count = 128
    has_zero_point: Literal[False] = False
    exclude_modules: list[str] = Field(default_factory=list)
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: Numbers | str | None = None
    config_groups: dict[str, Any] | None = None  # they restate quant_algo

    @classmethod
    def respelled(cls, section: Mapping[str, Any]) -> dict[str, Any]:
        """hf_quant_config.json has the keys one level down."""
        inner = section.get("quantization")
        if isinstance(inner, dict):
            section = {key: value for key, value in section.items() if key != "quantization"} | inner
        return super().respelled(section)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.config_groups and not self.quant_algo:
            raise ValueError("it has config_groups, but quant_algo is missing")
        return self

    def quantization(self) -> Quantization:
        encodings = {
            "FP8": Encoding(Layout(), FP8, (None, None), meant_for_8bit_activations=True),
            "FP8_PER_CHANNEL_PER_TOKEN": Encoding(Layout(), FP8, (1, None), meant_for_8bit_activations=True),
            "FP8_PB_WO": Encoding(Layout(), FP8, (self.group_size, self.group_size)),
        }
        groups = [Group([encodings[self.quant_algo]])] if self.quant_algo else []
        ignore = [fnmatch.translate(name) for name in self.exclude_modules]
        cache = self.kv_cache_quant_algo or self.kv_cache_scheme
        return Quantization(groups, ignore, str(cache or "FP8"), set(self.unknown_keys()))

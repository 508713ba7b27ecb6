"""The compressed-tensors format: what its config says of each module, and what in it we cannot run."""

import re
from typing import Any, Literal

from pydantic import BaseModel, field_validator

from tpu_serve.errors import CheckpointError
from tpu_serve.validation import reported_as

Format = Literal["float-quantized", "int-quantized", "naive-quantized", "mixed-precision"]

# Companions that go unread, and why that is no loss.
SKIPPED = {
    r"\.(input_scale|input_zero_point)$": "8-bit activations get a scale for each token instead of a calibrated one",
    r"\.(k_scale|v_scale|kv_scale|[kv]_zero_point|[kv]_proj\.output_scale)$": "the KV cache is not quantized",
    r"[._]weight_zero_point$": "symmetric weights have zero points of 0",
}


class Numbers(BaseModel):
    num_bits: Literal[8]
    type: Literal["int", "float"] = "int"

    @property
    def dtype(self) -> str:
        return "int8" if self.type == "int" else "float8_e4m3fn"


class WeightNumbers(Numbers):
    strategy: Literal["channel", "tensor"]
    symmetric: Literal[True] = True


class Group(BaseModel):
    targets: list[str]
    weights: WeightNumbers
    input_activations: Numbers | None = None
    format: Format | None = None

    @property
    def quantizes_activations(self) -> bool:
        return self.input_activations is not None and self.input_activations.dtype == self.weights.dtype


class QuantizationConfig(BaseModel):
    format: Format
    config_groups: dict[str, Group]
    ignore: list[str] | None = None
    transform_config: dict[str, Any] | None = None
    sparsity_config: dict[str, Any] | None = None

    @field_validator("transform_config")
    @classmethod
    def _no_transforms(cls, config: dict[str, Any] | None) -> None:
        if config:
            raise ValueError("transform_config (rotated weights) is not supported")

    @field_validator("sparsity_config")
    @classmethod
    def _not_sparse(cls, config: dict[str, Any] | None) -> None:
        if config and config.get("format", "dense") != "dense":
            raise ValueError(f"the sparse format {config['format']!r} is not supported")

    def group_of(self, module: str) -> Group | None:
        """A group that names the module wins over one that names its class."""
        groups = self.config_groups.values()
        named = (group for group in groups if _matches(module, group.targets))
        by_class = (
            group for group in groups if any(target.isidentifier() and target[0].isupper() for target in group.targets)
        )
        return next(named, None) or next(by_class, None)

    def ignores(self, module: str) -> bool:
        return _matches(module, self.ignore or [])


def parse_quantization(config: dict[str, Any]) -> QuantizationConfig | None:
    section = config.get("quantization_config") or config.get("compression_config")
    if not section:
        return None
    method = section.get("quant_method") if isinstance(section, dict) else None
    if method not in ("compressed-tensors", "compressed_tensors"):
        raise CheckpointError(
            f"the quantization method {method!r} is not supported; use a compressed-tensors checkpoint in FP8 or "
            "INT8, or a plain one with quantization='int8' or 'fp8'"
        )
    with reported_as(CheckpointError, "this compressed-tensors checkpoint is not supported"):
        return QuantizationConfig.model_validate(section)


def _matches(module: str, patterns: list[str]) -> bool:
    try:
        return any(re.match(p[3:], module) if p.startswith("re:") else p == module for p in patterns)
    except re.error as error:
        raise CheckpointError(f"quantization_config has the invalid pattern {error.pattern!r}: {error}") from None

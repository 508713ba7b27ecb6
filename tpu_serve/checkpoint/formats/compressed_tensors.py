"""Parses the config of compressed-tensors, the format that llm-compressor writes."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tpu_serve.checkpoint.formats.config_keys import ConfigSection, Lowercase, MethodConfig, key_set
from tpu_serve.checkpoint.formats.encoding import INPUTS, Encoding, ModuleGroup, Quantization
from tpu_serve.operands.weight import FP8
from tpu_serve.validation import Count

Format = Literal["float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision", "dense"]

FUSED_INTO_WEIGHTS = ("weight_input", "weight_output")  # transforms at these locations need no work at inference


def _parse_block_structure(value: Any) -> Any:
    return [int(size) for size in value.split("x")] if isinstance(value, str) else value  # older files say 128x128


def _strip_torch_prefix(value: Any) -> Any:
    return value.removeprefix("torch.") if isinstance(value, str) else value


class QuantizationArgs(ConfigSection):
    """How activations or the KV cache are quantized.

    Only the dtype matters, because their scales are either computed at run time or recognized by their tensors' shapes.
    """

    ignored_keys = key_set(
        "strategy symmetric dynamic group_size block_structure actorder scale_dtype zp_dtype observer observer_kwargs"
    )

    num_bits: int
    type: Literal["int", "float"] = "int"

    def __str__(self) -> str:
        return f"{'FP' if self.type == 'float' else 'INT'}{self.num_bits}"


class WeightArgs(QuantizationArgs):
    """How a config group's weights are quantized."""

    num_bits: Literal[4, 8]
    strategy: Literal["tensor", "channel", "group", "block"]
    symmetric: bool = True
    group_size: int | None = None
    block_structure: Annotated[tuple[Count, Count] | None, BeforeValidator(_parse_block_structure)] = None
    actorder: Annotated[str | bool, Lowercase] = False  # g_idx is checked while loading, whatever this says
    dynamic: Literal[False] = False
    scale_dtype: Annotated[Literal["float32", "float16", "bfloat16"], BeforeValidator(_strip_torch_prefix)] = "float32"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type == "float" and (self.num_bits == 4 or not self.symmetric):
            raise ValueError("its weights are FP4" if self.num_bits == 4 else "its FP8 weights are not symmetric")
        if self.actorder in (True, "group", "dynamic"):
            raise ValueError(f"actorder {self.actorder!r} permutes the groups; quantize with actorder 'weight'")
        if self.strategy == "group" and (self.group_size or 0) < 1:
            raise ValueError("the strategy 'group' needs a group_size")
        if self.strategy == "block" and not self.block_structure:
            raise ValueError("the strategy 'block' needs a block_structure")
        return self

    @property
    def block(self) -> tuple[int | None, int | None]:
        by_strategy = {"tensor": (None, None), "channel": (1, None), "group": (1, self.group_size)}
        return by_strategy.get(self.strategy) or self.block_structure or (None, None)


class ConfigGroup(ConfigSection):
    """One entry of `config_groups`: some target modules, and how they are quantized."""

    targets: list[str]
    weights: WeightArgs | None = None
    input_activations: QuantizationArgs | None = None
    format: Format | None = None

    def module_group(self, weights: WeightArgs, default_format: Format) -> ModuleGroup:
        """Returns the group's encodings. Integers may be packed or not; the kind that the config names is first."""
        activations = self.input_activations
        both_8bit = activations is not None and (activations.num_bits, activations.type) == (8, weights.type)
        unpacked = Encoding(FP8 if weights.type == "float" else "int8", weights.block, weights.symmetric, both_8bit)
        encodings = [unpacked]
        if weights.type == "int":
            dtype = f"int{weights.num_bits}"
            encodings.append(replace(unpacked, dtype=dtype, values_name="{name}_packed", packed_along=INPUTS))
        if (self.format or default_format) == "pack-quantized" or weights.num_bits == 4:
            encodings.reverse()
        by_class = any(target.isidentifier() and target[0].isupper() for target in self.targets)  # such as Linear
        return ModuleGroup(encodings, None if by_class else _patterns(self.targets))


class _TransformArgs(ConfigSection):
    ignored_keys = key_set("targets inverse ignore")

    location: str


class _Transform(ConfigSection):
    ignored_keys = key_set("type randomize requires_grad head_dim precision")

    apply: list[_TransformArgs] = Field(default_factory=list)


class _Transforms(ConfigSection):
    config_groups: dict[str, _Transform] = Field(default_factory=dict)


class CompressedTensors(MethodConfig):
    """The config of `quant_method: compressed-tensors`."""

    ignored_keys = key_set("""
        quant_method version provider quantization_status global_compression_ratio run_compressed dequantize
        use_optimized_inference attention_input_activations
    """)

    format: Format = "dense"
    config_groups: dict[str, ConfigGroup] = Field(default_factory=dict)
    ignore: list[str] | None = None
    kv_cache_scheme: Annotated[QuantizationArgs | str | None, BeforeValidator(lambda value: value or None)] = None
    transform_config: _Transforms | None = None
    sparsity_config: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, transform in (self.transform_config or _Transforms()).config_groups.items():
            if online := [use.location for use in transform.apply if use.location not in FUSED_INTO_WEIGHTS]:
                raise ValueError(f"transform_config's {name!r} must run at inference, at {online[0]!r}")
        if (sparse := (self.sparsity_config or {}).get("format", "dense")) != "dense":
            raise ValueError(f"its weights are in the sparse format {sparse!r}")
        return self

    def quantization(self) -> Quantization:
        groups = [each.module_group(each.weights, self.format) for each in self.config_groups.values() if each.weights]
        cache_type = str(self.kv_cache_scheme or "FP8").upper()
        return Quantization(groups, _patterns(self.ignore or []), cache_type, set(self.unknown_keys()))


def per_channel_config(dtype: str) -> dict[str, Any]:
    """Returns the config that `convert` writes when it quantizes. It is weight-only, as nothing was calibrated."""
    kind = "int" if dtype == "int8" else "float"
    weights = {"num_bits": 8, "type": kind, "symmetric": True, "strategy": "channel"}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{kind}-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }


def recognize_per_channel_config(section: Any) -> dict[str, Any] | None:
    """Returns the matching `per_channel_config` if `convert` wrote this section, and otherwise None.

    Some converted folders also declare 8-bit activations. Nothing was calibrated for those, so that key is dropped.
    """
    for config in map(per_channel_config, ("int8", FP8)):
        group = config["config_groups"]["group_0"]
        activations = {"input_activations": group["weights"] | {"strategy": "token", "dynamic": True}}
        if section in (config, config | {"config_groups": {"group_0": group | activations}}):
            return config
    return None


def _patterns(names: list[str]) -> list[str]:
    """Turns module names into regular expressions. A name that starts with re: is one already."""
    return [name[3:] if name.startswith("re:") else f"{re.escape(name)}$" for name in names]

"""compressed-tensors, which llm-compressor writes."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tpu_serve.checkpoint.formats.encoding import INPUTS, Encoding, Group, Layout, Quantization
from tpu_serve.checkpoint.formats.keys import Keys, Lowered, Method, words
from tpu_serve.operands.weight import FP8
from tpu_serve.validation import Count

Format = Literal["float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision", "dense"]

PLAIN, PACKED = Layout(), Layout(values="{name}_packed", packed_along=INPUTS)
FUSED_INTO_WEIGHTS = ("weight_input", "weight_output")


def _pair(value: Any) -> Any:
    return [int(size) for size in value.split("x")] if isinstance(value, str) else value  # older files say 128x128


def _without_torch(value: Any) -> Any:
    return value.removeprefix("torch.") if isinstance(value, str) else value


class Numbers(Keys):
    """Of activations or of the KV cache, whose scales are chosen at run time or found by their tensors' shapes."""

    harmless = words(
        "strategy symmetric dynamic group_size block_structure actorder scale_dtype zp_dtype observer observer_kwargs"
    )

    num_bits: int
    type: Literal["int", "float"] = "int"

    def __str__(self) -> str:
        return f"{'FP' if self.type == 'float' else 'INT'}{self.num_bits}"


class Weights(Numbers):
    num_bits: Literal[4, 8]
    strategy: Literal["tensor", "channel", "group", "block"]
    symmetric: bool = True
    group_size: int | None = None
    block_structure: Annotated[tuple[Count, Count] | None, BeforeValidator(_pair)] = None
    actorder: Annotated[str | bool, Lowered] = False  # a group index is checked as it loads, whatever this says
    dynamic: Literal[False] = False
    scale_dtype: Annotated[Literal["float32", "float16", "bfloat16"], BeforeValidator(_without_torch)] = "float32"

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
        by_row = {"tensor": (None, None), "channel": (1, None), "group": (1, self.group_size)}
        return by_row.get(self.strategy) or self.block_structure or (None, None)


class ConfigGroup(Keys):
    targets: list[str]
    weights: Weights | None = None
    input_activations: Numbers | None = None
    format: Format | None = None

    def group(self, weights: Weights, default_format: Format) -> Group:
        activations = self.input_activations
        both_8bit = activations is not None and (activations.num_bits, activations.type) == (8, weights.type)
        dtypes = {PLAIN: FP8} if weights.type == "float" else {PLAIN: "int8", PACKED: f"int{weights.num_bits}"}
        encodings = [Encoding(*pair, weights.block, weights.symmetric, both_8bit) for pair in dtypes.items()]
        if (self.format or default_format) == "pack-quantized" or weights.num_bits == 4:
            encodings.reverse()
        by_class = any(target.isidentifier() and target[0].isupper() for target in self.targets)
        return Group(encodings, None if by_class else _patterns(self.targets))


class _Use(Keys):
    harmless = words("targets inverse ignore")

    location: str


class _Transform(Keys):
    harmless = words("type randomize requires_grad head_dim precision")

    apply: list[_Use] = Field(default_factory=list)


class _Transforms(Keys):
    config_groups: dict[str, _Transform] = Field(default_factory=dict)


class CompressedTensors(Method):
    harmless = words("""
        quant_method version provider quantization_status global_compression_ratio run_compressed dequantize
        use_optimized_inference attention_input_activations
    """)

    format: Format = "dense"
    config_groups: dict[str, ConfigGroup] = Field(default_factory=dict)
    ignore: list[str] | None = None
    kv_cache_scheme: Annotated[Numbers | str | None, BeforeValidator(lambda value: value or None)] = None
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
        groups = [each.group(each.weights, self.format) for each in self.config_groups.values() if each.weights]
        cache_type = str(self.kv_cache_scheme or "FP8").upper()
        return Quantization(groups, _patterns(self.ignore or []), cache_type, set(self.unknown_keys()))


def by_channel(dtype: str) -> dict[str, Any]:
    """The section for a checkpoint that we quantize. Nothing has calibrated it for 8-bit activations."""
    kind = "int" if dtype == "int8" else "float"
    weights = {"num_bits": 8, "type": kind, "symmetric": True, "strategy": "channel"}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{kind}-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }


def as_converted(section: Any) -> dict[str, Any] | None:
    """`by_channel`'s section, if this is it. Some folders have it with 8-bit activations, which is no calibration."""
    for ours in map(by_channel, ("int8", FP8)):
        group = ours["config_groups"]["group_0"]
        claim = {"input_activations": group["weights"] | {"strategy": "token", "dynamic": True}}
        if section in (ours, ours | {"config_groups": {"group_0": group | claim}}):
            return ours
    return None


def _patterns(names: list[str]) -> list[str]:
    return [name[3:] if name.startswith("re:") else f"{re.escape(name)}$" for name in names]

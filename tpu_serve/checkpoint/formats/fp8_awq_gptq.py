"""Parses the configs of FP8, AWQ, GPTQ and AutoRound.

Each of them has one set of settings for the whole model, and optional rules that override those for some modules.
"""

import json
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from tpu_serve.checkpoint.formats.config_keys import Lowercase, MethodConfig, key_set
from tpu_serve.checkpoint.formats.encoding import INPUTS, OUTPUTS, SCALE, SCALE_INV, Encoding, ModuleGroup, Quantization
from tpu_serve.operands.weight import FP8
from tpu_serve.validation import Count

# The integer formats. A config supplies their number of bits, their group size and their symmetry.
GPTQ_V2 = Encoding(
    "int4",
    values_name="{module}.qweight",
    scale_names=("{module}.scales",),
    zeros_name="{module}.qzeros",
    group_index_name="{module}.g_idx",
    transposed=True,
    packed_along=INPUTS,
)
GPTQ = replace(GPTQ_V2, subtracted_from_zeros=1)
AWQ = replace(GPTQ_V2, packed_along=OUTPUTS, packing_order=(0, 4, 1, 5, 2, 6, 3, 7))
AUTO_ROUND_FORMATS = {
    "auto_round:auto_gptq": GPTQ,
    "auto_round:gptq": GPTQ,
    "auto_round": GPTQ_V2,
    "auto_round:gptqmodel": GPTQ_V2,
    "auto_round:auto_awq": AWQ,
    "auto_round:awq": AWQ,
}

# These keys only say how the weights were calibrated, or how the quantization tool itself would load and run them.
RECIPE_KEYS = key_set("""
    quant_method method provider meta backend lm_head block_name_to_quantize to_quant_block_names quant_block_list
    damp_percent damp_auto_increment true_sequential act_group_aware mse gptaq foem hessian fallback mock_quantization
    dataset tokenizer batch_size pad_token_id model_seqlen module_name_preceding_first_block cache_block_outputs
    model_name_or_path model_file_base_name max_input_length use_cuda_fp16 use_exllama disable_exllama exllama_config
    do_fuse fuse_max_seq_len modules_to_fuse autoround_version amp iters lr minmax_lr nsamples seqlen low_gpu_mem_usage
    gradient_accumulate_steps enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input scale_dtype
    supported_types static_kv_dtype static_kv_granularity static_attention_dtype static_attention_granularity
    act_data_type act_group_size act_sym act_dynamic
""")
ALIASES = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}
FORMAT_ALIASES = {"checkpoint_format": "format"}
FULL_MODULE_NAME = re.compile(r"model\.[\w.]+(_proj|\.gate|\.w[123])")  # cannot be a part of another module's name


def _flatten(names: Any) -> list[Any]:
    """Returns a flat list of names, given one name, a list, or a list of lists."""
    return [name for each in names for name in _flatten(each)] if isinstance(names, list) else [names]


Names = Annotated[list[str], BeforeValidator(lambda names: _flatten(names or []))]
Rule = Annotated[dict[str, Any], BeforeValidator(lambda rule: rule or {})]
Rules = Annotated[dict[str, Rule], BeforeValidator(lambda rules: rules or {})]
E4m3 = Annotated[str, Field(pattern=r"e4m3(fn)?$|^(fp8|float-quantized|naive-quantized)$"), Lowercase]


class _ConfigWithRules(MethodConfig):
    """A config whose rules can override its settings for some modules, or leave them unquantized.

    The fields below select modules. They are excluded from `model_dump`, which leaves the settings that a rule may set.
    """

    modules_to_not_convert: Names = Field([], exclude=True)
    ignored_layers: Names = Field([], exclude=True)
    modules_in_block_to_quantize: Names = Field([], exclude=True)
    dynamic: Rules = Field({}, exclude=True)  # GPTQModel's rules, by pattern; the prefix -: means unquantized
    extra_config: Rules = Field({}, exclude=True)  # AutoRound's rules, by a module's name or by a part of it

    @abstractmethod
    def encodings(self) -> list[Encoding]:
        """Returns the encodings that these settings allow, without regard to any rule."""

    def quantization(self) -> Quantization:
        groups, unquantized = [], list(self._unquantized_patterns())
        unknown = set(self.unknown_keys())
        for rule, names, patterns in self._rules():
            bits = rule.get("bits")
            if bits in (16, 32):
                unquantized += [*(f"{re.escape(name)}$" for name in names), *patterns]
            elif bits is not None and bits not in get_args(type(self).model_fields["bits"].annotation):
                groups.append(ModuleGroup([], patterns, names, unsupported=f"{bits!r:.20} bits"))
            else:
                overridden = self.model_validate(self.model_dump() | rule)
                groups.append(ModuleGroup(overridden.encodings(), patterns, names))
                unknown.update(overridden.unknown_keys())
        return Quantization([*groups, ModuleGroup(self.encodings())], unquantized, unknown_keys=unknown)

    def _unquantized_patterns(self) -> Iterator[str]:
        """Yields patterns of the modules that the config leaves unquantized."""
        yield from (rf"(.*\.)?{re.escape(name)}(\.|$)" for name in self.modules_to_not_convert + self.ignored_layers)
        yield from (pattern[2:] for pattern in self.dynamic if pattern.startswith("-:"))
        if chosen := list(map(re.escape, self.modules_in_block_to_quantize)):
            yield f"(?!.*({'|'.join(chosen)}))"

    def _rules(self) -> Iterator[tuple[dict[str, Any], frozenset[str], list[str]]]:
        """Yields each rule with the exact names and the patterns of its modules, in order of precedence."""
        by_name: dict[str, list[str]] = {}  # there may be an entry for every expert, but few different rules
        for name, rule in self.extra_config.items():
            by_name.setdefault(json.dumps(rule, sort_keys=True), []).append(name)
        for text, names in by_name.items():
            yield self.resolve_aliases(json.loads(text)), frozenset(names), []
        for name, rule in self.extra_config.items():
            if not FULL_MODULE_NAME.fullmatch(name):
                yield self.resolve_aliases(rule), frozenset(), [f".*(?:{name})"]
        for pattern, rule in self.dynamic.items():
            if not pattern.startswith("-:"):
                yield self.resolve_aliases(rule), frozenset(), [pattern.removeprefix("+:")]


class Fp8(_ConfigWithRules):
    """The config of `quant_method: fp8`, with one scale for each tensor, row or block."""

    # Keys about activation scales are ignored, because 8-bit activations get a scale for each token at run time.
    # The dtype of the weights' scales is ignored too, because it is read from their tensors.
    ignored_keys = RECIPE_KEYS | key_set("""
        group_size sym desc_act pack_dtype data_type packing_format dequantize modules_to_convert weight_per_tensor
        act_bits act_per_tensor activation_scale_ub kv_cache_scheme scale_fmt
    """)

    bits: Literal[8] = 8
    fmt: E4m3 = "e4m3"
    format: E4m3 = "e4m3"
    checkpoint_format: E4m3 | None = None
    expert_dtype: E4m3 = "fp8"
    activation_scheme: Annotated[str, Lowercase] = "dynamic"
    weight_block_size: tuple[Count, Count] | None = None
    weight_scale_method: Literal["tensor", "row", "block"] | None = None
    weight_scale_semantics: Literal["multiplier", "inverse"] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.weight_scale_method == "block" and not self.weight_block_size:
            raise ValueError("the weight_scale_method 'block' needs a weight_block_size")
        meta = str((self.model_extra or {}).get("meta")).lower()
        by_gptqmodel = self.weight_scale_method or self.checkpoint_format or "gptqmodel" in meta
        if by_gptqmodel and not self.weight_scale_semantics:
            raise ValueError(
                "it has GPTQModel's keys but no weight_scale_semantics, and GPTQModel's scales may divide or multiply; "
                "set that key to 'inverse', GPTQModel's default, or to 'multiplier'"
            )
        return self

    def encodings(self) -> list[Encoding]:
        blocks: dict[str, Any] = {"tensor": (None, None), "row": (1, None), "block": self.weight_block_size}
        implied = ["block"] if self.weight_block_size else ["tensor", "row"]
        methods = [self.weight_scale_method] if self.weight_scale_method else implied
        encoding = Encoding(FP8, meant_for_8bit_activations=self.activation_scheme != "none")
        if self.weight_scale_semantics == "inverse":
            encoding = replace(encoding, scale_names=(SCALE_INV,), scales_divide=True)
        elif self.weight_block_size:
            encoding = replace(encoding, scale_names=(SCALE_INV, SCALE))
        return [replace(encoding, block=blocks[method]) for method in methods]


class _PackedIntegers(_ConfigWithRules):
    """A config for integers packed into int32 words, with a scale and a zero point for each group of inputs."""

    ignored_keys = RECIPE_KEYS
    aliases: ClassVar = ALIASES

    bits: Literal[4, 8]
    group_size: Annotated[int, Field(ge=-1)]
    pack_dtype: Literal["int32", "torch.int32"] = "int32"
    data_type: Annotated[str, Field(pattern=r"^(opt_)?(rtn_)?u?int[48]?(_a?sym)?$"), Lowercase] = "int"
    act_bits: Literal[8, 16, 32] = 16  # activations stay unquantized even if this is 8, as in compressed-tensors' W4A8
    desc_act: bool = False
    static_groups: bool = False
    sym: bool = True

    @property
    @abstractmethod
    def base_encoding(self) -> Encoding:
        """The format that the config names: `GPTQ`, `GPTQ_V2` or `AWQ`."""

    @property
    def symmetric(self) -> bool:
        return self.sym

    @classmethod
    def resolve_aliases(cls, section: Mapping[str, Any]) -> dict[str, Any]:
        """Also reads `static_groups` from `meta`, where GPTQModel keeps it."""
        meta = section.get("meta")
        static = isinstance(meta, dict) and meta.get("static_groups") is True
        return super().resolve_aliases(section) | ({"static_groups": True} if static else {})

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        permutes = self.desc_act and self.group_size > 0 and not self.static_groups
        if permutes and self.base_encoding != AWQ:  # AWQ ignores desc_act
            raise ValueError("desc_act permutes the groups; quantize without it, or with static_groups")
        return self

    def encodings(self) -> list[Encoding]:
        block = (1, self.group_size if self.group_size > 0 else None)
        return [replace(self.base_encoding, dtype=f"int{self.bits}", block=block, symmetric=self.symmetric)]


class Awq(_PackedIntegers):
    """The config of `quant_method: awq`."""

    aliases: ClassVar = ALIASES | FORMAT_ALIASES | {"version": "format"}

    bits: Literal[4]
    format: Annotated[Literal["gemm"], Lowercase] = "gemm"
    zero_point: bool = True
    backend: str = "auto"

    @property
    def base_encoding(self) -> Encoding:
        return AWQ

    @property
    def symmetric(self) -> bool:
        """Whether there are no zero points. Either `sym` or `zero_point` can say that there are."""
        return self.sym and not self.zero_point

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.backend.lower() == "llm-awq":
            raise ValueError("the backend 'llm-awq' packs its weights for GEMV; use a checkpoint in the gemm format")
        return self


class Gptq(_PackedIntegers):
    """The config of `quant_method: gptq`."""

    aliases: ClassVar = ALIASES | FORMAT_ALIASES

    format: Annotated[Literal["gptq", "gptq_v2"], Lowercase] = "gptq"

    @classmethod
    def resolve_aliases(cls, section: Mapping[str, Any]) -> dict[str, Any]:
        """Also takes `version` as the format if it names a GPTQ one. More often it is a tool's version, or gemm."""
        found = super().resolve_aliases(section)
        if str(found.get("version")).lower().startswith("gptq"):
            return super().resolve_aliases({"checkpoint_format": found.pop("version")} | found)
        return found

    @property
    def base_encoding(self) -> Encoding:
        return GPTQ if self.format == "gptq" else GPTQ_V2


class AutoRound(_PackedIntegers):
    """The config of `quant_method: auto-round`, which stores its tensors in GPTQ's or AWQ's format."""

    packing_format: Literal[tuple(AUTO_ROUND_FORMATS)] | None = None  # type: ignore[valid-type]

    @property
    def base_encoding(self) -> Encoding:
        return AUTO_ROUND_FORMATS[self.packing_format] if self.packing_format else GPTQ

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.packing_format or self.sym):  # symmetric zero points are checked against the layout as they load
            raise ValueError("packing_format is missing, so its zero points could be read in two ways")
        if self.base_encoding == AWQ and self.bits != 4:
            raise ValueError(f"packing_format {self.packing_format!r} is read in 4 bits only, but bits is {self.bits}")
        return self

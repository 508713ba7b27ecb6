"""The methods with one set of numbers and rules that vary them by module: FP8, AWQ, GPTQ and AutoRound."""

import json
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from tpu_serve.checkpoint.formats.encoding import INPUTS, OUTPUTS, Encoding, Group, Layout, Quantization
from tpu_serve.checkpoint.formats.keys import Lowered, Method, words
from tpu_serve.operands.weight import FP8
from tpu_serve.validation import Count

GPTQ_V2 = Layout("{module}.qweight", ("{module}.scales",), "{module}.qzeros", "{module}.g_idx", True, INPUTS)
GPTQ = replace(GPTQ_V2, zeros_short_by=1)
AWQ = replace(GPTQ_V2, packed_along=OUTPUTS, order=(0, 4, 1, 5, 2, 6, 3, 7))
AUTO_ROUND_LAYOUTS = {
    "auto_round:auto_gptq": GPTQ,
    "auto_round:gptq": GPTQ,
    "auto_round": GPTQ_V2,
    "auto_round:gptqmodel": GPTQ_V2,
    "auto_round:auto_awq": AWQ,
    "auto_round:awq": AWQ,
}

# How the weights were calibrated, and how the writer's own library would load and run them.
RECIPE = words("""
    quant_method method provider meta backend lm_head block_name_to_quantize to_quant_block_names quant_block_list
    damp_percent damp_auto_increment true_sequential act_group_aware mse gptaq foem hessian fallback mock_quantization
    dataset tokenizer batch_size pad_token_id model_seqlen module_name_preceding_first_block cache_block_outputs
    model_name_or_path model_file_base_name max_input_length use_cuda_fp16 use_exllama disable_exllama exllama_config
    do_fuse fuse_max_seq_len modules_to_fuse autoround_version amp iters lr minmax_lr nsamples seqlen low_gpu_mem_usage
    gradient_accumulate_steps enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input scale_dtype
    supported_types static_kv_dtype static_kv_granularity static_attention_dtype static_attention_granularity
    act_data_type act_group_size act_sym act_dynamic
""")
SYNONYMS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}
FORMAT_SYNONYMS = {"checkpoint_format": "format"}
WHOLE_NAME = re.compile(r"model\.[\w.]+(_proj|\.gate|\.w[123])")  # of one module, so it is no part of another's


def _flat(names: Any) -> list[Any]:
    """Writers give one name, a list, or a list of lists."""
    return [name for each in names for name in _flat(each)] if isinstance(names, list) else [names]


Names = Annotated[list[str], BeforeValidator(lambda names: _flat(names or []))]
Rule = Annotated[dict[str, Any], BeforeValidator(lambda rule: rule or {})]
Rules = Annotated[dict[str, Rule], BeforeValidator(lambda rules: rules or {})]
E4m3 = Annotated[str, Field(pattern=r"e4m3(fn)?$|^(fp8|float-quantized|naive-quantized)$"), Lowered]


class _Ruled(Method):
    """The fields that choose modules are excluded from a dump, which so holds the numbers that a rule may replace."""

    modules_to_not_convert: Names = Field([], exclude=True)
    ignored_layers: Names = Field([], exclude=True)
    modules_in_block_to_quantize: Names = Field([], exclude=True)
    dynamic: Rules = Field({}, exclude=True)  # GPTQModel's rules, by pattern. The prefix -: leaves modules plain
    extra_config: Rules = Field({}, exclude=True)  # AutoRound's rules, by a module's name or by a part of it

    @abstractmethod
    def encodings(self) -> list[Encoding]: ...

    def quantization(self) -> Quantization:
        groups, plain = [], list(self._plain())
        unknown = set(self.unknown_keys())
        for rule, names, patterns in self._rules():
            bits = rule.get("bits")
            if bits in (16, 32):
                plain += [*(f"{re.escape(name)}$" for name in names), *patterns]
            elif bits is not None and bits not in get_args(type(self).model_fields["bits"].annotation):
                groups.append(Group([], patterns, names, refusal=f"{bits!r:.20} bits"))
            else:
                varied = self.model_validate(self.model_dump() | rule)
                groups.append(Group(varied.encodings(), patterns, names))
                unknown.update(varied.unknown_keys())
        return Quantization([*groups, Group(self.encodings())], plain, unknown_keys=unknown)

    def _plain(self) -> Iterator[str]:
        yield from (rf"(.*\.)?{re.escape(name)}(\.|$)" for name in self.modules_to_not_convert + self.ignored_layers)
        yield from (pattern[2:] for pattern in self.dynamic if pattern.startswith("-:"))
        if chosen := list(map(re.escape, self.modules_in_block_to_quantize)):
            yield f"(?!.*({'|'.join(chosen)}))"

    def _rules(self) -> Iterator[tuple[dict[str, Any], frozenset[str], list[str]]]:
        """Each rule with the names and the patterns of its modules, in order of precedence."""
        by_name: dict[str, list[str]] = {}  # there may be an entry for every expert, but few different rules
        for name, rule in self.extra_config.items():
            by_name.setdefault(json.dumps(rule, sort_keys=True), []).append(name)
        for text, names in by_name.items():
            yield self.respelled(json.loads(text)), frozenset(names), []
        for name, rule in self.extra_config.items():
            if not WHOLE_NAME.fullmatch(name):
                yield self.respelled(rule), frozenset(), [f".*(?:{name})"]
        for pattern, rule in self.dynamic.items():
            if not pattern.startswith("-:"):
                yield self.respelled(rule), frozenset(), [pattern.removeprefix("+:")]


class Fp8(_Ruled):
    # 8-bit activations get a scale for each token at run time, whatever the writer chose for them. The type of the
    # weights' scales is read from their tensors.
    harmless = RECIPE | words("""
        group_size sym desc_act pack_dtype data_type packing_format dequantize modules_to_convert weight_per_tensor
        act_bits act_per_tensor activation_scale_ub kv_cache_scheme scale_fmt
    """)

    bits: Literal[8] = 8
    fmt: E4m3 = "e4m3"
    format: E4m3 = "e4m3"
    checkpoint_format: E4m3 | None = None
    expert_dtype: E4m3 = "fp8"
    activation_scheme: Annotated[str, Lowered] = "dynamic"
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
        layout = Layout(scales=Layout.scales[::-1] if self.weight_block_size else Layout.scales)
        if self.weight_scale_semantics == "inverse":
            layout = Layout(scales=("{name}_scale_inv",), scales_divide=True)
        return [
            Encoding(layout, FP8, blocks[method], meant_for_8bit_activations=self.activation_scheme != "none")
            for method in ([self.weight_scale_method] if self.weight_scale_method else implied)
        ]


class _Packed(_Ruled):
    """Integers in words, with a scale and a zero point for each group of inputs."""

    harmless = RECIPE
    spellings: ClassVar = SYNONYMS

    bits: Literal[4, 8]
    group_size: Annotated[int, Field(ge=-1)]
    pack_dtype: Literal["int32", "torch.int32"] = "int32"
    data_type: Annotated[str, Field(pattern=r"^(opt_)?(rtn_)?u?int[48]?(_a?sym)?$"), Lowered] = "int"
    act_bits: Literal[8, 16, 32] = 16  # activations stay wide, as with compressed-tensors' W4A8
    desc_act: bool = False
    static_groups: bool = False
    sym: bool = True

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    @property
    def symmetric(self) -> bool:
        return self.sym

    @classmethod
    def respelled(cls, section: Mapping[str, Any]) -> dict[str, Any]:
        """GPTQModel keeps some of its settings under meta."""
        meta = section.get("meta")
        static = isinstance(meta, dict) and meta.get("static_groups") is True
        return super().respelled(section) | ({"static_groups": True} if static else {})

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        if self.desc_act and self.group_size > 0 and not self.static_groups and self.layout != AWQ:  # AWQ ignores it
            raise ValueError("desc_act permutes the groups; quantize without it, or with static_groups")
        return self

    def encodings(self) -> list[Encoding]:
        block = (1, self.group_size if self.group_size > 0 else None)
        return [Encoding(self.layout, f"int{self.bits}", block, self.symmetric)]


class Awq(_Packed):
    spellings: ClassVar = SYNONYMS | FORMAT_SYNONYMS | {"version": "format"}

    bits: Literal[4]
    format: Annotated[Literal["gemm"], Lowered] = "gemm"
    zero_point: bool = True
    backend: str = "auto"

    @property
    def layout(self) -> Layout:
        return AWQ

    @property
    def symmetric(self) -> bool:
        """Either key can say that there are zero points."""
        return self.sym and not self.zero_point

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.backend.lower() == "llm-awq":
            raise ValueError("the backend 'llm-awq' packs its weights for GEMV; use a checkpoint in the gemm format")
        return self


class Gptq(_Packed):
    spellings: ClassVar = SYNONYMS | FORMAT_SYNONYMS

    format: Annotated[Literal["gptq", "gptq_v2"], Lowered] = "gptq"

    @classmethod
    def respelled(cls, section: Mapping[str, Any]) -> dict[str, Any]:
        """The key version may name the format, but is more often a writer's own version or AWQ's gemm."""
        found = super().respelled(section)
        if str(found.get("version")).lower().startswith("gptq"):
            return super().respelled({"checkpoint_format": found.pop("version")} | found)
        return found

    @property
    def layout(self) -> Layout:
        return GPTQ if self.format == "gptq" else GPTQ_V2


class AutoRound(_Packed):
    packing_format: Literal[tuple(AUTO_ROUND_LAYOUTS)] | None = None  # type: ignore[valid-type]

    @property
    def layout(self) -> Layout:
        return AUTO_ROUND_LAYOUTS[self.packing_format] if self.packing_format else GPTQ

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.packing_format or self.sym):  # symmetric zero points are checked against the layout as they load
            raise ValueError("packing_format is missing, so its zero points could be read in two ways")
        if self.layout == AWQ and self.bits != 4:
            raise ValueError(f"packing_format {self.packing_format!r} is read in 4 bits only, but bits is {self.bits}")
        return self

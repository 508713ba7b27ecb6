"""Parses a checkpoint's quantization config into a `Quantization`, and refuses what cannot be run exactly.

To add a format, write a `MethodConfig` that describes it as `Encoding`s, and list that class in `METHODS`.
"""

from collections.abc import Mapping
from typing import Any

from tpu_serve.checkpoint.formats.compressed_tensors import CompressedTensors
from tpu_serve.checkpoint.formats.config_keys import MethodConfig, differ, unsupported_keys
from tpu_serve.checkpoint.formats.encoding import Quantization
from tpu_serve.checkpoint.formats.fp8_awq_gptq import AutoRound, Awq, Fp8, Gptq
from tpu_serve.checkpoint.formats.modelopt import ModelOpt
from tpu_serve.errors import CheckpointError
from tpu_serve.validation import reported_as

METHODS: dict[str, type[MethodConfig]] = {
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "awq": Awq,
    "gptq": Gptq,
    "auto-round": AutoRound,
    "modelopt": ModelOpt,
}
METHOD_ALIASES = {"awq-marlin": "awq", "gptq-marlin": "gptq", "fbgemm-fp8": "fp8", "intel/auto-round": "auto-round"}
# Quantization tools write these files beside config.json. They may be the only place that names the method, or may
# have keys that config.json lacks.
SIDE_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json")
INTEGER_METHODS = ("awq", "gptq", "auto-round")
# These keys list unquantized modules. Lists that differ are joined, since the tensors' dtypes decide in the end.
EXCLUSIONS = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")

Section = dict[str, Any]


def parse_quantization(
    config: Mapping[str, Any], side_files: Mapping[str, Section], converted: bool
) -> tuple[Quantization | None, list[str]]:
    """Returns the checkpoint's quantization, if it has any, and notes on the files and keys that were skipped.

    `side_files` maps file names to their contents. If config.json has quantization settings, it decides the method.
    Otherwise the first side file that names or implies one does. All files that describe that method are then merged.
    """
    main_section = quantization_section(config)
    sections = {file: section for file, section in {"config.json": main_section, **side_files}.items() if section}
    named = [(file, _named_method(file, section)) for file, section in sections.items()]
    guessed = [(file, _guessed_method(section)) for file, section in sections.items()]
    candidates = ((file, method) for file, method in named + guessed if method or file == "config.json")
    deciding_file, method = next(candidates, (None, None))
    if not deciding_file:
        return None, [f"Skipped {file}: it names no quantization method." for file in sections]
    if method not in METHODS:
        problem = f"{deciding_file} names the quantization method {method!r}, which is not supported"
        raise CheckpointError(
            f"{problem if method else f'the quantization settings in {deciding_file} name no quant_method'}; use a "
            f"checkpoint in {', '.join(METHODS)}, or a plain one with quantization='int8' or 'fp8'"
        )
    notes = []
    for file in [file for file, section in sections.items() if not _describes(file, section, method)]:
        for problem in unsupported_keys(sections.pop(file), nested=True):
            raise CheckpointError(f"in {file}, {problem}; or delete that file, if it is stale")
        notes.append(f"Skipped {file}: {deciding_file} says that the method is {method}.")
    merged, contradictions = _merge_sections(METHODS[method], sections)
    if contradictions and not (converted and main_section):  # `convert` has checked config.json against the tensors
        raise CheckpointError(f"{contradictions[0]}; correct the file that is wrong")
    notes += [f"Followed config.json where {contradiction}." for contradiction in contradictions[:1]]
    files = " and ".join(sections)
    with reported_as(CheckpointError, f"this {method} checkpoint is not supported, going by {files}"):
        quantization = METHODS[method].model_validate(merged).quantization()
    if unknown := ", ".join(map(repr, sorted(quantization.unknown_keys))):
        notes.append(f"Ignored unknown quantization keys in {files}, which may change the results: {unknown:.1000}.")
    return quantization, notes


def quantization_section(config: Mapping[str, Any]) -> Section | None:
    """Returns the quantization settings in config.json, under whichever of their usual keys they are."""
    parents = [parent for parent in (config, config.get("text_config")) if isinstance(parent, dict)]
    sections = [parent.get(key) for parent in parents for key in ("quantization_config", "compression_config")]
    if isinstance(config.get("quantization"), dict):  # MLX writes this key, without a quant_method, so it is refused
        sections.append(config["quantization"])
    section = next(filter(None, sections), None)
    if not isinstance(section, dict | None):
        raise CheckpointError(f"config.json's quantization_config must be an object, but is {section!r:.80}")
    return section


def _named_method(file: str, section: Section) -> str | None:
    """Returns the method that a section names, spelled as in `METHODS`."""
    if label := section.get("quant_method") or section.get("method"):
        name = str(label).lower().replace("_", "-")[:80]
        return METHOD_ALIASES.get(name, name)
    return "modelopt" if file == "hf_quant_config.json" or "quant_algo" in section else None


def _guessed_method(section: Section) -> str | None:
    """Guesses the method from a section's keys, for files from older tools that do not name it."""
    return "awq" if section.keys() & {"zero_point", "w_bit"} else "gptq" if "bits" in section else None


def _describes(file: str, section: Section, method: str) -> bool:
    """Returns whether a file describes this method.

    A file that names no method is assumed to, unless it looks like 4-bit AWQ or GPTQ and `method` is not of that kind.
    """
    if label := _named_method(file, section):
        return label == method
    return method in INTEGER_METHODS or not _guessed_method(section) or section.get("bits") == 8


def _merge_sections(config_class: type[MethodConfig], sections: Mapping[str, Section]) -> tuple[Section, list[str]]:
    """Merges the keys of all the files, and lists the honoured keys on which they contradict each other.

    Such a key keeps the value from the first file.
    """
    merged: Section = {}
    contradictions = []

    def merge(earlier: Any, later: Any, key: str, file: str) -> Any:
        if earlier in (None, []) or later in (None, []):
            return later if earlier in (None, []) else earlier
        if isinstance(earlier, dict) and isinstance(later, dict):
            return earlier | {name: merge(earlier.get(name), later[name], f"{key}.{name}", file) for name in later}
        if key in EXCLUSIONS and isinstance(earlier, list) and isinstance(later, list):
            return earlier + later
        if differ(earlier, later):
            contradictions.append(f"the quantization key {key:.200} is {earlier!r:.80}, but {file} says {later!r:.80}")
        return earlier

    for file, section in sections.items():
        for key, value in config_class.resolve_aliases(section).items():
            earlier = merged.get(key)
            merged[key] = merge(earlier, value, key, file) if key in config_class.model_fields else earlier or value
    return merged, contradictions

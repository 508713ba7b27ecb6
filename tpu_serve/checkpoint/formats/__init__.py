"""What a checkpoint says of its quantization. Each method has a reader, which refuses what cannot be run exactly."""

from collections.abc import Mapping
from typing import Any

from tpu_serve.checkpoint.formats.compressed_tensors import CompressedTensors
from tpu_serve.checkpoint.formats.encoding import Quantization
from tpu_serve.checkpoint.formats.keys import Method, differ
from tpu_serve.checkpoint.formats.methods import AutoRound, Awq, Fp8, Gptq
from tpu_serve.checkpoint.formats.modelopt import ModelOpt
from tpu_serve.errors import CheckpointError
from tpu_serve.validation import reported_as

METHODS: dict[str, type[Method]] = {
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "awq": Awq,
    "gptq": Gptq,
    "auto-round": AutoRound,
    "modelopt": ModelOpt,
}
OTHER_LABELS = {"awq-marlin": "awq", "gptq-marlin": "gptq", "fbgemm-fp8": "fp8", "intel/auto-round": "auto-round"}
# Writers leave these beside config.json. Some name the format nowhere else, and some hold keys that config.json lacks.
SIDE_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json")

Section = dict[str, Any]


def parse_quantization(
    config: Mapping[str, Any], side_files: Mapping[str, Section]
) -> tuple[Quantization | None, list[str]]:
    """The quantization, and a note on whatever in the files was passed over. `side_files` has contents by name."""
    sections = {file: section for file, section in {"config.json": _section(config), **side_files}.items() if section}
    if not sections:
        return None, []
    methods = {file: _method(file, section) for file, section in sections.items()}
    ruling, method = next(iter(methods.items()))
    if method not in METHODS:
        problem = f"{ruling} names the quantization method {method!r}, which is not supported"
        raise CheckpointError(
            f"{problem if method else f'the quantization settings in {ruling} name no quant_method'}; use a "
            f"checkpoint in {', '.join(METHODS)}, or a plain one with quantization='int8' or 'fp8'"
        )
    notes = [
        f"Skipped {file}: {ruling} says that the method is {method}." for file in methods if methods[file] != method
    ]
    sections = {file: section for file, section in sections.items() if methods[file] == method}
    files = " and ".join(sections)
    with reported_as(CheckpointError, f"this {method} checkpoint is not supported, going by {files}"):
        quantization = METHODS[method].model_validate(_merged(METHODS[method], sections)).quantization()
    if unknown := ", ".join(map(repr, sorted(quantization.unknown_keys))):
        notes.append(f"Ignored unknown quantization keys in {files}, which may change the results: {unknown:.1000}.")
    return quantization, notes


def _section(config: Mapping[str, Any]) -> Section | None:
    holders = [holder for holder in (config, config.get("text_config")) if isinstance(holder, dict)]
    sections = [holder.get(key) for holder in holders for key in ("quantization_config", "compression_config")]
    if isinstance(config.get("quantization"), dict):  # MLX's, which has no quant_method and so is refused
        sections.append(config["quantization"])
    section = next(filter(None, sections), None)
    if not isinstance(section, dict | None):
        raise CheckpointError(f"config.json's quantization_config must be an object, but is {section!r:.80}")
    return section


def _method(file: str, section: Section) -> str | None:
    """Files that older writers made have no label, but keys that only one of them writes."""
    if label := section.get("quant_method") or section.get("method"):
        name = str(label).lower().replace("_", "-")[:80]
        return OTHER_LABELS.get(name, name)
    if file == "hf_quant_config.json" or "quant_algo" in section:
        return "modelopt"
    if file == "config.json":
        return None
    return "awq" if section.keys() & {"zero_point", "w_bit"} else "gptq" if "bits" in section else None


def _merged(reader: type[Method], sections: Mapping[str, Section]) -> Section:
    """The keys of all the files. A number or a name that is honoured must be the same wherever it is given."""
    merged: Section = {}
    for file, section in sections.items():
        for key, value in reader.respelled(section).items():
            earlier = merged.setdefault(key, value)
            if isinstance(earlier, dict) and isinstance(value, dict):
                merged[key] = earlier | {name: each for name, each in value.items() if name not in earlier}
            elif key not in reader.model_fields or isinstance(value, list):
                merged[key] = earlier or value
            elif differ(earlier, value):
                raise CheckpointError(
                    f"the quantization key {key} is {earlier!r:.80}, but {file} says {value!r:.80}; "
                    "correct the file that is wrong"
                )
    return merged

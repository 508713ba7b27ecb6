"""What a checkpoint says of its quantization. Each method has a reader, which refuses what cannot be run exactly."""

from collections.abc import Mapping
from typing import Any

from tpu_serve.checkpoint.formats.compressed_tensors import CompressedTensors
from tpu_serve.checkpoint.formats.encoding import Quantization
from tpu_serve.checkpoint.formats.keys import Method, differ, refusals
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
INTEGER_METHODS = ("awq", "gptq", "auto-round")
# Lists of the modules that are left plain. Where there are tensors, those decide, so such lists cannot contradict.
EXCLUSIONS = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")

Section = dict[str, Any]


def parse_quantization(
    config: Mapping[str, Any], side_files: Mapping[str, Section], converted: bool
) -> tuple[Quantization | None, list[str]]:
    """The quantization, and a note on whatever in the files was passed over. `side_files` has contents by name."""
    own = section_of(config)
    sections = {file: section for file, section in {"config.json": own, **side_files}.items() if section}
    named = ((file, name(file, sections[file])) for name in (_label, _guess) for file in sections)
    ruling, method = next(((file, method) for file, method in named if method or file == "config.json"), (None, None))
    if not ruling:
        return None, [f"Skipped {file}: it names no quantization method." for file in sections]
    if method not in METHODS:
        problem = f"{ruling} names the quantization method {method!r}, which is not supported"
        raise CheckpointError(
            f"{problem if method else f'the quantization settings in {ruling} name no quant_method'}; use a "
            f"checkpoint in {', '.join(METHODS)}, or a plain one with quantization='int8' or 'fp8'"
        )
    notes = []
    for file in [file for file, section in sections.items() if not _belongs(file, section, method)]:
        for problem in refusals(sections.pop(file), nested=True):
            raise CheckpointError(f"in {file}, {problem}; or delete that file, if it is stale")
        notes.append(f"Skipped {file}: {ruling} says that the method is {method}.")
    merged, contradictions = _merged(METHODS[method], sections)
    if contradictions and not (converted and own):  # `convert` has checked config.json against the tensors
        raise CheckpointError(f"{contradictions[0]}; correct the file that is wrong")
    notes += [f"Followed config.json where {contradiction}." for contradiction in contradictions[:1]]
    files = " and ".join(sections)
    with reported_as(CheckpointError, f"this {method} checkpoint is not supported, going by {files}"):
        quantization = METHODS[method].model_validate(merged).quantization()
    if unknown := ", ".join(map(repr, sorted(quantization.unknown_keys))):
        notes.append(f"Ignored unknown quantization keys in {files}, which may change the results: {unknown:.1000}.")
    return quantization, notes


def section_of(config: Mapping[str, Any]) -> Section | None:
    holders = [holder for holder in (config, config.get("text_config")) if isinstance(holder, dict)]
    sections = [holder.get(key) for holder in holders for key in ("quantization_config", "compression_config")]
    if isinstance(config.get("quantization"), dict):  # MLX's, which has no quant_method and so is refused
        sections.append(config["quantization"])
    section = next(filter(None, sections), None)
    if not isinstance(section, dict | None):
        raise CheckpointError(f"config.json's quantization_config must be an object, but is {section!r:.80}")
    return section


def _label(file: str, section: Section) -> str | None:
    if label := section.get("quant_method") or section.get("method"):
        name = str(label).lower().replace("_", "-")[:80]
        return OTHER_LABELS.get(name, name)
    return "modelopt" if file == "hf_quant_config.json" or "quant_algo" in section else None


def _guess(file: str, section: Section) -> str | None:
    """Files that older writers made have no label, but keys that tell them apart."""
    return "awq" if section.keys() & {"zero_point", "w_bit"} else "gptq" if "bits" in section else None


def _belongs(file: str, section: Section, method: str) -> bool:
    """A file without a label does, unless it describes narrow integers and the method has no such keys."""
    if label := _label(file, section):
        return label == method
    return method in INTEGER_METHODS or not _guess(file, section) or section.get("bits") == 8


def _merged(reader: type[Method], sections: Mapping[str, Section]) -> tuple[Section, list[str]]:
    """The keys of all the files, and the honoured ones on which they differ. Those keep their first value."""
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
        for key, value in reader.respelled(section).items():
            earlier = merged.get(key)
            merged[key] = merge(earlier, value, key, file) if key in reader.model_fields else earlier or value
    return merged, contradictions

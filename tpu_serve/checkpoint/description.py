"""Reads a checkpoint's config files and tensor headers. Start-up, `plan` and `convert` all begin here."""

from dataclasses import dataclass
from typing import Any

from tpu_serve.checkpoint.files.contents import read_contents
from tpu_serve.checkpoint.files.converted import is_converted
from tpu_serve.checkpoint.files.folder import Folder
from tpu_serve.checkpoint.files.tensors import FLOATS, Contents
from tpu_serve.checkpoint.formats import SIDE_FILES, parse_quantization, quantization_section
from tpu_serve.checkpoint.formats.compressed_tensors import recognize_per_channel_config
from tpu_serve.checkpoint.formats.encoding import Quantization
from tpu_serve.errors import CheckpointError
from tpu_serve.models import parse_family
from tpu_serve.models.family import Family

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Description:
    """Everything that is known about a checkpoint before any weight is read."""

    settings: dict[str, Any]  # config.json
    family: Family
    quantization: Quantization | None
    contents: Contents | None  # None for dummy weights
    notes: list[str]  # for the user, about files and keys that were skipped


def read_description(folder: Folder, dummy: bool = False) -> Description:
    """Describes a checkpoint, or refuses it. With `dummy`, only the config files are read.

    The headers are read as late as possible, so that an unsupported config is refused without waiting for them.
    """
    converted = is_converted(folder.path)
    notes = _check_adapter(folder, converted)
    settings = folder.read_json("config.json")
    if written_by_convert := converted and recognize_per_channel_config(settings.get("quantization_config")):
        settings["quantization_config"] = written_by_convert
    family = parse_family(settings)
    side_files = {name: content for name in SIDE_FILES if (content := folder.read_json(name, required=False))}
    # If only a side file says that the model is quantized, it may be stale, so the tensors decide.
    contents = read_contents(folder) if side_files and not (dummy or quantization_section(settings)) else None
    if written_by_convert or (contents and _is_unquantized(contents)):
        reason = "`convert` quantized a plain model" if written_by_convert else "the weights are not quantized"
        notes += [f"Skipped {name}: {reason}." for name in side_files]
        side_files = {}
    quantization, format_notes = parse_quantization(settings, side_files, converted)
    contents = None if dummy else contents or read_contents(folder)
    return Description(settings, family, quantization, contents, notes + format_notes)


def _is_unquantized(contents: Contents) -> bool:
    """Returns whether there are no quantized weights and no scales, not even those of a quantized KV cache."""
    return all(
        each.dtype in (*FLOATS, "int64") and not name.endswith("_scale") for name, each in contents.tensors.items()
    )


def _check_adapter(folder: Folder, converted: bool) -> list[str]:
    """Refuses a folder that holds a PEFT adapter, or returns a note if `convert` only copied the adapter's config.

    transformers would apply the adapter and vLLM would not, so neither choice is safe to make for the user.
    """
    found = [name for name in ADAPTER_FILES if (folder.path / name).exists()]
    if converted and found == [ADAPTER_CONFIG]:
        return [f"Skipped {ADAPTER_CONFIG}: this is the base model, since `convert` takes no adapter's weights."]
    if found:
        base = (folder.path / "config.json").exists()
        raise CheckpointError(
            f"{folder.repository or folder.path} holds a LoRA or other PEFT adapter ({', '.join(found)}), and adapters "
            "are not supported; merge it into the base model with PEFT's merge_and_unload"
            + (", or serve the base model from a folder without the adapter's files" if base else "")
        )
    return []

"""What a checkpoint's small files and headers say that it is. Start-up, `plan` and `convert` all begin here."""

from dataclasses import dataclass
from typing import Any

from tpu_serve.checkpoint.files.contents import read_contents
from tpu_serve.checkpoint.files.converted import is_converted
from tpu_serve.checkpoint.files.folder import Folder
from tpu_serve.checkpoint.files.tensors import FLOATS, Contents
from tpu_serve.checkpoint.formats import SIDE_FILES, parse_quantization, section_of
from tpu_serve.checkpoint.formats.compressed_tensors import as_converted
from tpu_serve.checkpoint.formats.encoding import Quantization
from tpu_serve.errors import CheckpointError
from tpu_serve.models import parse_family
from tpu_serve.models.family import Family

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Description:
    settings: dict[str, Any]  # config.json
    family: Family
    quantization: Quantization | None
    contents: Contents | None  # None for dummy weights
    notes: list[str]  # on what was passed over


def read_description(folder: Folder, dummy: bool = False) -> Description:
    """The headers are read as late as can be, so that what the small files rule out is refused first."""
    converted = is_converted(folder.path)
    notes = _check_adapter(folder, converted)
    settings = folder.read_json("config.json")
    if ours := converted and as_converted(settings.get("quantization_config")):
        settings["quantization_config"] = ours
    family = parse_family(settings)
    side_files = {name: content for name in SIDE_FILES if (content := folder.read_json(name, required=False))}
    contents = read_contents(folder) if side_files and not (dummy or section_of(settings)) else None
    if ours or (contents and _is_plain(contents)):
        reason = "`convert` quantized a plain model" if ours else "the weights are not quantized"
        notes += [f"Skipped {name}: {reason}." for name in side_files]
        side_files = {}
    quantization, more = parse_quantization(settings, side_files, converted)
    contents = None if dummy else contents or read_contents(folder)
    return Description(settings, family, quantization, contents, notes + more)


def _is_plain(contents: Contents) -> bool:
    """A checkpoint that is calibrated only for a narrow KV cache has plain weights, but scales."""
    return all(
        each.dtype in (*FLOATS, "int64") and not name.endswith("_scale") for name, each in contents.tensors.items()
    )


def _check_adapter(folder: Folder, converted: bool) -> list[str]:
    """transformers would apply the adapter and vLLM would not, so neither reading of the folder is safe."""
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

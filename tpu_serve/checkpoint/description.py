"""What a checkpoint's small files say that it is. Start-up, `plan` and `convert` all begin here."""

from dataclasses import dataclass
from typing import Any

from tpu_serve.checkpoint.converted import is_converted
from tpu_serve.checkpoint.folder import Folder
from tpu_serve.checkpoint.formats import SIDE_FILES, parse_quantization
from tpu_serve.checkpoint.formats.compressed_tensors import without_uncalibrated_activations
from tpu_serve.checkpoint.formats.encoding import Quantization
from tpu_serve.errors import CheckpointError
from tpu_serve.models import parse_family
from tpu_serve.models.family import Family

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Description:
    settings: dict[str, Any]  # config.json
    family: Family
    quantization: Quantization | None
    notes: list[str]  # on what was passed over


def read_description(folder: Folder) -> Description:
    _refuse_adapter(folder)
    settings = folder.read_json("config.json")
    if is_converted(folder.path) and (section := settings.get("quantization_config")):
        settings["quantization_config"] = without_uncalibrated_activations(section)
    family = parse_family(settings)
    side_files = {name: folder.read_json(name, required=False) for name in SIDE_FILES}
    return Description(settings, family, *parse_quantization(settings, side_files))


def _refuse_adapter(folder: Folder) -> None:
    """transformers would apply the adapter and vLLM would not, so neither reading of the folder is safe."""
    if found := [name for name in ADAPTER_FILES if (folder.path / name).exists()]:
        base = (folder.path / "config.json").exists()
        raise CheckpointError(
            f"{folder.repository or folder.path} holds a LoRA or other PEFT adapter ({', '.join(found)}), and adapters "
            "are not supported; merge it into the base model with PEFT's merge_and_unload"
            + (", or serve the base model from a folder without the adapter's files" if base else "")
        )

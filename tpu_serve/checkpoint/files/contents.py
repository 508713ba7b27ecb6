"""A folder's tensors, whichever way they are stored."""

from tpu_serve.checkpoint.files import converted
from tpu_serve.checkpoint.files.folder import Folder
from tpu_serve.checkpoint.files.safetensors import read_safetensors
from tpu_serve.checkpoint.files.tensors import Contents


def read_contents(folder: Folder) -> Contents:
    return converted.read_converted(folder) if converted.is_converted(folder.path) else read_safetensors(folder)


def has_weights(folder: Folder) -> bool:
    """Of any kind, even one that would be refused."""
    files = (file for kind in ("safetensors", "bin", "pt", "pth", "gguf") for file in folder.path.glob(f"*.{kind}"))
    return bool(folder.repository) or converted.is_converted(folder.path) or any(files)


def download(folder: Folder) -> None:
    """Fetches the weights of a model on the hub. It comes after the plan, so that a refusal is quick."""
    if folder.repository:
        folder.download(
            converted.read_manifest(folder).files if converted.is_converted(folder.path) else folder.weight_files()
        )

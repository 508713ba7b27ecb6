"""Lists and downloads a folder's tensors, whether they are in safetensors files or in a converted checkpoint."""

from tpu_serve.checkpoint.files import converted
from tpu_serve.checkpoint.files.folder import Folder
from tpu_serve.checkpoint.files.safetensors import read_safetensors
from tpu_serve.checkpoint.files.tensors import Contents


def read_contents(folder: Folder) -> Contents:
    return converted.read_converted(folder) if converted.is_converted(folder.path) else read_safetensors(folder)


def has_weights(folder: Folder) -> bool:
    """Returns whether the model has weights in any file format, even one that would be refused."""
    files = (file for kind in ("safetensors", "bin", "pt", "pth", "gguf") for file in folder.path.glob(f"*.{kind}"))
    return bool(folder.repository) or converted.is_converted(folder.path) or any(files)


def download(folder: Folder) -> None:
    """Downloads the weights of a model on the hub. Call it after planning, so that a refusal need not wait for it."""
    if folder.repository:
        folder.download(
            converted.read_manifest(folder).files if converted.is_converted(folder.path) else folder.weight_files()
        )

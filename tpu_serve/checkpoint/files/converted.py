"""Reads what `tpu-serve convert` wrote. Users keep these folders, so every version that was ever written must open.

Version 1. Beside the config and the tokenizer lie a manifest, and Orbax checkpoints of about a gigabyte each. They hold
the source's tensors under its names, each as a matrix whose rows are its last axis. None depends on a mesh or a chip.
"""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from jaxtyping import Shaped
from pydantic import AfterValidator, BaseModel

from tpu_serve.checkpoint.files.folder import Folder
from tpu_serve.checkpoint.files.tensors import Contents, Tensor
from tpu_serve.errors import CheckpointError
from tpu_serve.validation import reported_as

MANIFEST, VERSION = "tpu_serve.json", 1
CACHE_BYTES = 2**28  # of decompressed chunks, which neighbouring reads share


def _inside(name: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"{name!r} lies outside the folder")
    return name


Inside = Annotated[str, AfterValidator(_inside)]


class Entry(BaseModel):
    part: Inside
    dtype: str
    shape: tuple[int, ...]


class Manifest(BaseModel):
    format_version: int = VERSION
    tensors: dict[str, Entry]
    files: dict[Inside, int]  # their sizes


@dataclass(frozen=True)
class OrbaxTensor(Tensor):
    part: Path
    context: Any

    def flat(self, start: int, stop: int) -> Shaped[np.ndarray, " elements"]:
        """Through TensorStore, which is Orbax's storage, since Orbax itself restores only whole shards."""
        import tensorstore

        store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{self.part}/"}, "path": self.name}
        spec = {"driver": "zarr", "kvstore": store, "fill_missing_data_reads": False, "recheck_cached_data": False}
        width = self.shape[-1] if self.shape else 1
        try:
            array = tensorstore.open(spec, read=True, context=self.context()).result()
            rows = array[start // width : -(-stop // width)].read().result()
        except ValueError as error:
            raise CheckpointError(f"{self.name} in {self.part} is damaged: {str(error).partition(' [')[0]}") from None
        return rows.ravel()[start % width :][: stop - start]


def is_converted(path: Path) -> bool:
    return (path / MANIFEST).exists()


def read_manifest(folder: Folder) -> Manifest:
    content = folder.read_json(MANIFEST)
    if (version := content.get("format_version")) != VERSION:
        raise CheckpointError(
            f"{folder.path} has format version {version!r}, but this tpu-serve reads version {VERSION}; upgrade it"
        )
    with reported_as(CheckpointError, MANIFEST):
        return Manifest.model_validate(content)


def read_converted(folder: Folder) -> Contents:
    manifest, contents = read_manifest(folder), Contents()
    for name, size in manifest.files.items():
        file = folder.path / name
        if not file.exists():
            contents.faults += [] if folder.repository else [f"{name} is missing"]
        elif file.stat().st_size != size:
            contents.faults.append(f"{name} has {file.stat().st_size} bytes, but was written with {size}")

    @functools.cache
    def context() -> Any:
        import tensorstore

        return tensorstore.Context({"cache_pool": {"total_bytes_limit": CACHE_BYTES}})

    root = folder.path.resolve()  # TensorStore takes no path with .. in it
    for name, entry in manifest.tensors.items():
        contents.tensors[name] = OrbaxTensor(name, entry.dtype, entry.shape, root / entry.part, context)
    return contents

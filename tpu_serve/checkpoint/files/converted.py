"""Reads what `tpu-serve convert` wrote. Users keep these folders, so every version that was ever written must open.

A version 1 folder has the config, the tokenizer, a manifest, and Orbax checkpoints ("parts") of about a gigabyte each.
The parts hold the source checkpoint's tensors under their original names, each reshaped to [-1, its last axis]. Nothing
in the folder depends on a mesh or a chip.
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
CACHE_BYTES = 2**28  # for decompressed chunks, which neighbouring reads share


def _check_inside_folder(name: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"{name!r} lies outside the folder")
    return name


RelativePath = Annotated[str, AfterValidator(_check_inside_folder)]


class Entry(BaseModel):
    """The manifest's record of one tensor."""

    part: RelativePath
    dtype: str
    shape: tuple[int, ...]


class Manifest(BaseModel):
    """The contents of tpu_serve.json."""

    format_version: int = VERSION
    tensors: dict[str, Entry]
    files: dict[RelativePath, int]  # the size of each file in bytes


@dataclass(frozen=True)
class OrbaxTensor(Tensor):
    """A tensor in a converted checkpoint."""

    part: Path
    context: Any  # a function that returns the TensorStore context that all tensors share

    def flat(self, start: int, stop: int) -> Shaped[np.ndarray, " elements"]:
        """Reads through TensorStore, Orbax's storage layer, because Orbax itself restores only whole shards."""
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
    """Lists the manifest's tensors, and records each file that is missing or has the wrong size."""
    manifest, contents = read_manifest(folder), Contents()
    for name, size in manifest.files.items():
        file = folder.path / name
        if not file.exists():
            contents.file_problems += [] if folder.repository else [f"{name} is missing"]
        elif file.stat().st_size != size:
            contents.file_problems.append(f"{name} has {file.stat().st_size} bytes, but was written with {size}")

    @functools.cache
    def context() -> Any:
        import tensorstore

        return tensorstore.Context({"cache_pool": {"total_bytes_limit": CACHE_BYTES}})

    root = folder.path.resolve()  # TensorStore rejects a path that contains ..
    for name, entry in manifest.tensors.items():
        contents.tensors[name] = OrbaxTensor(name, entry.dtype, entry.shape, root / entry.part, context)
    return contents

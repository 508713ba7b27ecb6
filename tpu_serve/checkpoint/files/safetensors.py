"""Lists the tensors of safetensors files from their headers. For a model on the hub, this needs no download."""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Shaped
from safetensors import SafetensorError, safe_open

from tpu_serve.checkpoint.files.folder import Folder
from tpu_serve.checkpoint.files.reading import Extent, read
from tpu_serve.checkpoint.files.tensors import Contents, Tensor

DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
DTYPES |= {"I8": "int8", "U8": "uint8", "I32": "int32", "I64": "int64", "F64": "float64", "BOOL": "bool"}


@dataclass(frozen=True)
class WeightFile:
    """One safetensors file, which all of its tensors refer to."""

    path: Path

    @cached_property
    def data_start(self) -> int:
        """The offset at which the header ends. It is read lazily, since the file may not be downloaded yet."""
        return 8 + int.from_bytes(read(Extent(self.path, 0, 8)).tobytes(), "little")


@dataclass(frozen=True)
class SafetensorsTensor(Tensor):
    """A tensor in a safetensors file."""

    file: WeightFile
    offset: int  # in bytes, from the end of the header

    def extents(self, start: int, stop: int) -> tuple[Extent]:
        first, size = self.file.data_start + self.offset, np.dtype(self.dtype).itemsize
        return (Extent(self.file.path, first + start * size, first + stop * size),)

    def flat(self, start: int, stop: int) -> Shaped[np.ndarray, " elements"]:
        """Reads the raw bytes, because the numpy reader of the safetensors library does not support FP8."""
        return read(*self.extents(start, stop)).view(self.dtype)


def read_safetensors(folder: Folder) -> Contents:
    """Reads every file's header. A bad file is recorded, so that one report can list it with any bad tensors."""
    files, contents = folder.weight_files(), Contents()
    with ThreadPoolExecutor(16) as threads:
        headers = list(threads.map(partial(_header_or_problem, folder), files))
    found: dict[str, SafetensorsTensor] = {}
    for (file, listed), header in zip(files.items(), headers, strict=True):
        if isinstance(header, str):
            contents.file_problems.append(f"{file} {header}")
            contents.unreadable |= listed
            continue
        source = WeightFile(folder.path / file)
        for name, entry in header.items():
            if name in found:
                contents.file_problems.append(f"{name} is in both {found[name].file.path.name} and {file}")
            dtype, offset = DTYPES.get(entry["dtype"], entry["dtype"]), entry["data_offsets"][0]
            found[name] = SafetensorsTensor(name, dtype, tuple(entry["shape"]), source, offset)
    if not any(files.values()):  # without an index, each tensor of a bad file would later be reported as missing
        contents.raise_problems({})
    contents.tensors.update(found)
    return contents


def _header_or_problem(folder: Folder, name: str) -> Mapping[str, Any] | str:
    """Returns a file's header, or the end of a sentence that says what is wrong with the file."""
    file = folder.path / name
    if not file.exists():
        return folder.remote_header(name) or "is missing"
    try:
        with file.open("rb") as stream:
            start = stream.read(64)
            if start.startswith(b"version https://git-lfs"):
                return "is a Git LFS pointer, not the weights; run `git lfs pull`"
            with safe_open(file, "numpy"):  # it checks the header against the file's size
                stream.seek(8)
                header = json.loads(stream.read(int.from_bytes(start[:8], "little")))
    except OSError as error:
        return f"cannot be read ({error.strerror or error})"
    except SafetensorError as error:
        return f"is damaged or cut short, at {file.stat().st_size} bytes ({error})"
    return {key: entry for key, entry in header.items() if key != "__metadata__"}

"""The tensors in safetensors files, known from their headers and read in slices."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches numpy the narrow floats' names)
import numpy as np
from jaxtyping import Shaped
from safetensors import SafetensorError, safe_open

from tpu_serve.errors import CheckpointError

DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F8_E4M3": "float8_e4m3fn", "I8": "int8"}
FLOATS = ("bfloat16", "float16", "float32")


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: Path
    offset: int

    def mapped(self) -> Shaped[np.ndarray, "..."]:
        """A view that reads only what is indexed, and gives its memory back when dropped."""
        # safetensors' own numpy reader has no FP8 types.
        return np.asarray(np.memmap(self.file, self.dtype, "r", self.offset, self.shape or (1,)))


def read_headers(files: Iterable[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    faults = []
    for file in files:
        try:
            found = _read_header(file)
        except (OSError, SafetensorError) as error:
            faults.append(f"{file.name} " + (f"is damaged or cut short ({error})" if file.exists() else "is missing"))
            continue
        faults += [f"{name} is in both {tensors[name].file.name} and {file.name}" for name in found if name in tensors]
        tensors |= found
    refuse_if(faults)
    return tensors


def refuse_if(faults: list[str], most: int = 12) -> None:
    if faults := list(dict.fromkeys(faults)):
        lines = faults[:most] + ([f"and {len(faults) - most} more"] if len(faults) > most else [])
        raise CheckpointError("the checkpoint cannot be loaded:\n  " + "\n  ".join(lines))


def _read_header(file: Path) -> dict[str, Tensor]:
    with safe_open(file, "numpy"), file.open("rb") as stream:  # safe_open checks the header against the file
        size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(size))
    header.pop("__metadata__", None)
    return {
        name: Tensor(name, DTYPES.get(t["dtype"], t["dtype"]), tuple(t["shape"]), file, 8 + size + t["data_offsets"][0])
        for name, t in header.items()
    }

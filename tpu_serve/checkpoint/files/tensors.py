"""A checkpoint's tensors: known by name, type and shape, and read in parts."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import ml_dtypes  # noqa: F401  (teaches numpy the narrow floats' names)
import numpy as np
from jaxtyping import Shaped

from tpu_serve.checkpoint.files.reading import Extent

FLOATS = ("bfloat16", "float16", "float32")


@dataclass(frozen=True)
class Tensor(ABC):
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @abstractmethod
    def flat(self, start: int, stop: int) -> Shaped[np.ndarray, " elements"]:
        """These elements, in row-major order."""

    def extents(self, start: int, stop: int) -> tuple[Extent, ...]:
        """Where `flat` would read them, if they lie in a file as they are."""
        return ()

    def whole(self) -> Shaped[np.ndarray, "..."]:
        return self.flat(0, self.size).reshape(self.shape)


@dataclass
class Contents:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)  # of whole files
    lost: set[str] = field(default_factory=set)  # the tensors that those files should hold

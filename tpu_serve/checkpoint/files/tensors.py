"""A checkpoint's tensors as its headers describe them, and the report of what is wrong with them."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import ml_dtypes  # noqa: F401  (registers bfloat16 and the FP8 dtypes with numpy)
import numpy as np
from jaxtyping import Shaped

from tpu_serve.checkpoint.files.reading import Extent
from tpu_serve.errors import CheckpointError

FLOATS = ("bfloat16", "float16", "float32")
MAX_REPORT_CHARACTERS, MAX_PROBLEMS_OF_A_KIND = 1500, 4


@dataclass(frozen=True)
class Tensor(ABC):
    """A tensor in a checkpoint. Its data is read on demand, a range of elements at a time."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @abstractmethod
    def flat(self, start: int, stop: int) -> Shaped[np.ndarray, " elements"]:
        """Reads the elements from `start` to `stop`, counted in row-major order."""

    def extents(self, start: int, stop: int) -> tuple[Extent, ...]:
        """Returns the byte ranges that `flat` would read, or none if the elements are not stored as raw bytes."""
        return ()

    def read_all(self) -> Shaped[np.ndarray, "..."]:
        return self.flat(0, self.size).reshape(self.shape)


@dataclass
class Contents:
    """All the tensors of a checkpoint by name, and the problems of the files that could not be read."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    file_problems: list[str] = field(default_factory=list)
    unreadable: set[str] = field(default_factory=set)  # the tensors that the index places in a missing or damaged file

    def raise_problems(self, tensor_problems: Mapping[str, str]) -> None:
        """Raises one error with the files' problems and `tensor_problems`, if there are any.

        `tensor_problems` is keyed by tensor name. Unreadable tensors are left out, as their file is reported already.
        """
        others = (problem for name, problem in tensor_problems.items() if name not in self.unreadable)
        if lines := _summarize([*self.file_problems, *others]):
            raise CheckpointError("the checkpoint cannot be loaded:\n  " + "\n  ".join(lines))


def _summarize(problems: Iterable[str]) -> list[str]:
    """Returns the problems that fit in a short report, and a line that counts the rest.

    A long report picks one problem of each kind first, so that a thousand missing experts hide nothing else. Each
    problem starts with the name of its tensor or file, and two are of one kind if they differ only in their numbers.
    """
    kinds, complaints, ranks = Counter[str](), Counter[str](), {}
    for problem in dict.fromkeys(problems):
        kind = re.sub(r"\d+", "", problem)
        complaint = kind.partition(" ")[2]  # without the name
        ranks[problem] = (kinds[kind], complaints[complaint])
        complaints[complaint] += not kinds[kind]
        kinds[kind] += 1
    shown, room = set(), MAX_REPORT_CHARACTERS
    for problem in sorted(ranks, key=ranks.__getitem__):
        if room > 0 and ranks[problem][0] < MAX_PROBLEMS_OF_A_KIND:
            shown.add(problem)
            room -= len(problem)
    lines = [problem for problem in ranks if problem in shown]
    if len(shown) < len(ranks):
        lines.append(f"and {len(ranks) - len(shown)} more")
    return lines

"""What the scheduler knows of a sequence."""

import sys
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    salt: bytes = b""  # only sequences with the same salt share pages
    marks: Mapping[int, bytes] = field(default_factory=dict)  # by position, what the tokens from there do not show
    most_tokens: int = sys.maxsize  # it ends there at the latest
    call: object = field(default_factory=object)  # sequences with the same one share one turn
    computed: int = 0
    pages: "array[int]" = field(default_factory=lambda: array("i"))  # which a step copies without converting
    page_keys: list[bytes] = field(default_factory=list)
    slot: int | None = None  # its row in the devices' per-sequence state, while it runs
    in_flight: int = 0  # its chunks that are scheduled, but not yet completed
    is_paused: bool = False  # it keeps its slot, but is not decoded
    preempted_at: int | None = None  # the step
    cached_tokens: int | None = None  # how many the prefix cache supplied when it first ran

    @property
    def skippable(self) -> int:
        """How many tokens may come from the prefix cache. The last must run, for its logits."""
        return len(self.tokens) - 1

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed


S = TypeVar("S", bound=Sequence)

"""The two types that the scheduler shares with the engine and the runner: a sequence, and its part of one step."""

import sys
from collections import abc
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Int32


@dataclass(eq=False)
class Sequence:
    """One prompt and the tokens generated after it. A request with `n` completions has `n` sequences."""

    tokens: list[int]
    salt: bytes = b""  # only sequences with the same salt share cached blocks
    # Content that the token ids do not identify, such as an image's hash, keyed by the position where it starts.
    extra_hash_keys: abc.Mapping[int, bytes] = field(default_factory=dict)
    max_length: int = sys.maxsize  # the most tokens that it can reach, prompt included
    call: object = field(default_factory=object)  # sequences with the same `call` get one fair share between them
    is_paused: bool = False  # a paused sequence keeps its slot and its blocks, but is not decoded

    # The scheduler writes these.
    computed: int = 0  # how many tokens are in the cache, or will be once the scheduled steps have run
    slot: int | None = None  # its row in the devices' per-sequence state, while it is running
    in_flight: int = 0  # how many of its chunks are scheduled but not yet completed
    preempted_at: int | None = None  # the step in which it was last preempted
    cached_tokens: int | None = None  # how many tokens the prefix cache supplied when it was first admitted
    block_hashes: list[bytes] = field(default_factory=list)  # of its leading full blocks, computed on demand

    # The runner reads these. The scheduler never does.
    prompt_length: int = 0
    sampling_row: bytes = b""  # its row of SamplingMetadata, packed
    position_shifts: Int32[np.ndarray, "prompt_length+1 3"] | None = None  # M-RoPE offsets, only with images
    top_prompt_logprobs: int = 0  # how many of the likeliest tokens to report at each prompt position

    @property
    def max_cached_tokens(self) -> int:
        """How many leading tokens may come from the prefix cache. The last token always runs, to get its logits."""
        return len(self.tokens) - 1

    @property
    def pending_logprobs(self) -> range:
        """The positions whose logits are still needed for prompt log-probabilities."""
        return range(0)

    @property
    def uncomputed(self) -> int:
        """How many of its tokens have not been scheduled yet."""
        return len(self.tokens) - self.computed


S = TypeVar("S", bound=Sequence)


class Chunk(NamedTuple, Generic[S]):
    """One sequence's part of a step: the positions from `start` up to `end`, followed by an optional draft.

    With async scheduling, `end` may be one past the sequence's tokens. That token is still on the devices.
    """

    sequence: S
    start: int
    end: int
    do_sample: bool  # whether a token is sampled after it, which is not so in the middle of a prefill
    admitted: bool  # whether the sequence was given its slot in this step
    draft: abc.Sequence[int] = ()  # speculative tokens to verify, at the positions from `end` on

"""Speculative decoding by prompt lookup: the draft is what followed an earlier occurrence of the last few tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from tpu_serve.config import SpeculativeConfig


class NgramProposer:
    """Proposes one sequence's drafts.

    It keeps the tokens as a string with one character for each, which Python searches faster than numpy or an index.
    """

    def __init__(self, config: SpeculativeConfig) -> None:
        self._shortest, self._longest = config.lookup_sizes
        self._max_tokens, self._text = config.num_speculative_tokens, ""

    def propose(self, tokens: list[int]) -> list[int]:
        """Returns what follows the first occurrence of the longest matching suffix, as vLLM does."""
        # Only the new tokens are converted, so `tokens` may only have grown since the last call.
        self._text += "".join(map(chr, tokens[len(self._text) :]))
        start = 0
        for size in range(self._shortest, self._longest + 1):  # a longer suffix cannot match earlier, so one pass does
            if (place := self._text.find(self._text[-size:], max(start - size, 0), -1)) < 0:
                break
            start = place + size
        return tokens[start : start + self._max_tokens] if start else []


@dataclass
class SpeculationStats:
    """Counts drafts and their accepted tokens, for the metrics."""

    accepted_at: list[int]  # by position in the draft
    drafts: int = 0
    tokens: int = 0

    def count_accepted(self, draft: Sequence[int], sampled: Sequence[int]) -> int:
        """Returns how many leading tokens of a draft equal those sampled in their place, and adds it to the counts."""
        accepted = 0
        while accepted < len(draft) and draft[accepted] == sampled[accepted]:
            self.accepted_at[accepted] += 1
            accepted += 1
        self.drafts, self.tokens = self.drafts + 1, self.tokens + len(draft)
        return accepted

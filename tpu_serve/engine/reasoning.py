"""Determines whether a model's output starts inside reasoning, which the chat template may have opened or closed."""

import enum
import itertools
from collections.abc import Sequence

from tpu_serve.engine.text.tokenizer import Tokenizer

REASONING_TAGS = OPEN_TAG, CLOSE_TAG = "<think>", "</think>"


class ReasoningState(enum.Enum):
    """Whether the output begins with reasoning."""

    NONE = enum.auto()  # the output has no reasoning
    OPTIONAL = enum.auto()  # the output has reasoning only if it begins with the opening tag
    OPEN = enum.auto()  # the output is reasoning until the closing tag


def reasoning_state_after(prompt: Sequence[int], tokenizer: Tokenizer, parser: str, is_chat: bool) -> ReasoningState:
    """Returns the state in which the output of this prompt begins.

    Only the prompt's last turn counts, because earlier turns may hold old reasoning or a user's mention of the tags. A
    prompt that is not a chat has reasoning only if it opens the tag itself.
    """
    turn_markers = {token for text, token in tokenizer.added_tokens.items() if text not in REASONING_TAGS}
    last_turn = list(itertools.takewhile(lambda token: token not in turn_markers, reversed(prompt)))[::-1]
    text = tokenizer.decode(last_turn)
    opened, closed = text.rfind(OPEN_TAG), text.rfind(CLOSE_TAG)
    # A turn marker anywhere but at the very start shows that the prompt is a rendered chat.
    is_chat = is_chat or len(last_turn) < len(prompt) - 1
    if closed > opened or not (is_chat or opened >= 0):
        return ReasoningState.NONE
    # DeepSeek-R1 always reasons, and may omit the opening tag.
    return ReasoningState.OPEN if opened >= 0 or parser == "deepseek_r1" else ReasoningState.OPTIONAL

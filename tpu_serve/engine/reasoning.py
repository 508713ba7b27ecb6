"""Where a reasoning model stands when its output begins. The template may have opened its thought, or closed it."""

import enum
import itertools
from collections.abc import Sequence

from tpu_serve.engine.text.tokenizer import Tokenizer

REASONING_TAGS = OPEN, CLOSE = "<think>", "</think>"


class ReasoningState(enum.Enum):
    NONE = enum.auto()  # the output is all answer
    OPTIONAL = enum.auto()  # it is a thought only if it begins with the opening tag
    OPEN = enum.auto()  # it is a thought until the closing tag


def reasoning_state_after(prompt: Sequence[int], tokenizer: Tokenizer, parser: str, is_chat: bool) -> ReasoningState:
    """Only the last turn counts: earlier ones may hold old thoughts, or a user's mention of the tags."""
    markers = {token for text, token in tokenizer.added_tokens.items() if text not in REASONING_TAGS}
    last_turn = list(itertools.takewhile(lambda token: token not in markers, reversed(prompt)))[::-1]
    text = tokenizer.decode(last_turn)
    opened, closed = text.rfind(OPEN), text.rfind(CLOSE)
    is_chat = is_chat or len(last_turn) < len(prompt) - 1  # a marker that is not the first token ends a turn
    if closed > opened or not (is_chat or opened >= 0):
        return ReasoningState.NONE
    return (
        ReasoningState.OPEN if opened >= 0 or parser == "deepseek_r1" else ReasoningState.OPTIONAL
    )  # R1 may omit the opening tag

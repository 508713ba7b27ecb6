"""Separates a model's reasoning, between <think> and </think>, from the content that follows it."""

from tpu_serve.engine.reasoning import CLOSE_TAG, OPEN_TAG, ReasoningState
from tpu_serve.serving.parsers import partial_tag_start


class ReasoningParser:
    """Parses one completion. `state` says whether the prompt has left the model inside its reasoning."""

    def __init__(self, state: ReasoningState) -> None:
        self._may_open, self._in_reasoning = state is not ReasoningState.NONE, state is ReasoningState.OPEN
        self._just_closed = False
        self._buffer = ""  # text that may turn out to be part of a tag

    def push(self, delta: str, final: bool) -> tuple[str, str]:
        """Takes the next piece of text, and returns the reasoning and the content that have become certain."""
        text, self._buffer, reasoning = self._buffer + delta, "", ""
        if self._may_open:
            start = text.lstrip()
            if start.startswith(OPEN_TAG):
                text, self._in_reasoning = start.removeprefix(OPEN_TAG), True
            elif OPEN_TAG.startswith(start) and not final:
                self._buffer = text
                return "", ""
            self._may_open = False
        if self._in_reasoning:
            reasoning, closed, text = text.partition(CLOSE_TAG)
            if closed:
                self._in_reasoning, self._just_closed = False, True
            elif not final:
                certain = partial_tag_start(CLOSE_TAG, reasoning)
                reasoning, self._buffer = reasoning[:certain], reasoning[certain:]
        if self._just_closed:  # Chat templates put blank lines between the reasoning and the content.
            text = text.lstrip("\n")
            self._just_closed = not text
        return reasoning, text

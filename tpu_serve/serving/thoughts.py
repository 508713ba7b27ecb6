"""Sets a model's thought apart from its answer as the text arrives. How the text is split makes no difference."""

from tpu_serve.engine.reasoning import CLOSE, OPEN, ReasoningState


def before_partial(tag: str, text: str) -> int:
    """The length of the text without an ending that could begin the tag."""
    start = text.rfind(tag[0], -len(tag))
    return start if start >= 0 and tag.startswith(text[start:]) else len(text)


class ThoughtParser:
    def __init__(self, thought: ReasoningState) -> None:
        self._may_open, self._inside = thought is not ReasoningState.NONE, thought is ReasoningState.OPEN
        self._just_closed = False
        self._held = ""

    def push(self, new: str, final: bool) -> tuple[str, str]:
        """What is now known to be thought, and what to be answer."""
        text, self._held, thought = self._held + new, "", ""
        if self._may_open:
            start = text.lstrip()
            if start.startswith(OPEN):
                text, self._inside = start.removeprefix(OPEN), True
            elif OPEN.startswith(start) and not final:
                self._held = text
                return "", ""
            self._may_open = False
        if self._inside:
            thought, closed, text = text.partition(CLOSE)
            if closed:
                self._inside, self._just_closed = False, True
            elif not final:
                safe = before_partial(CLOSE, thought)
                thought, self._held = thought[:safe], thought[safe:]
        if self._just_closed:  # templates put blank lines before the answer
            text = text.lstrip("\n")
            self._just_closed = not text
        return thought, text

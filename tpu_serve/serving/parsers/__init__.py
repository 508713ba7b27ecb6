"""Parses a chat model's output into reasoning, content and tool calls while it streams.

Every parser here gives the same result however the text is split into pieces.
"""


def partial_tag_start(tag: str, text: str) -> int:
    """Returns the index at which the end of `text` could be the beginning of `tag`, or `len(text)` if it cannot."""
    start = text.rfind(tag[0], -len(tag))
    return start if start >= 0 and tag.startswith(text[start:]) else len(text)

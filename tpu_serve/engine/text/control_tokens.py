"""Tells the control tokens that a chat template writes from those that a user, a tool or a document only spells.

A conversation is rendered twice. The second time, the characters that begin and end control tokens are masked in all
untrusted text. A control token that is still whole in that rendering is the template's own, however the template trims,
joins or rewrites the messages.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from tpu_serve.engine.text.messages import Conversation
from tpu_serve.errors import RequestError

TRUSTED_ROLES = ("system", "developer", "assistant", "model")

# GLM's users end a message with this token to turn reasoning off.
USER_SWITCHES = ("/nothink",)
# These tags open no turn, and users are meant to write them: prompts describe the format of the answer, and Qwen's
# template accepts a tool's result as a user message. They stay tokens there unless the tokenizer calls them special.
USER_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")

BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # DeepSeek's role markers have full-width bars, and are not special
BRACKETED = re.compile(r"<.+>|\[.+\]")
FIRST_MASK = 0xDB80  # masks are lone surrogates, which no valid prompt contains


class RenderedChat(NamedTuple):
    text: str
    masked: str  # the same text, character by character, but with no whole control token in its untrusted parts
    control_tokens: frozenset[str]


class ControlTokens:
    """The special tokens, and the other added tokens that give a conversation its structure in this template."""

    def __init__(self, added: Collection[str], special: Collection[str], template: str) -> None:
        self._tokens = frozenset(
            token
            for token in added
            if len(token.strip()) > 1  # a single character has no other spelling
            and (token in special or BARRED.fullmatch(token) or (BRACKETED.fullmatch(token) and token in template))
        )
        edges = sorted({character for token in self._tokens for character in _edges(token)})
        self._masks = {character: chr(FIRST_MASK + index) for index, character in enumerate(edges)}
        self._for_users = [*USER_SWITCHES, *(tag for tag in USER_TAGS if tag not in special)]

    def render(
        self, render: Callable[[Conversation, Any], str], messages: Conversation, documents: Any
    ) -> RenderedChat:
        """`render` applies the template to messages and documents."""
        text = render(messages, documents)
        check_unicode(text)
        hidden = [self._mask_message(message) for message in messages], self._mask(documents, ())
        if hidden == (messages, documents):
            return RenderedChat(text, text, self._tokens)
        masked = render(*hidden)
        del hidden  # each copy of the largest request can take 64 MiB
        for mask in self._masks.values():
            if (escaped := f"\\u{ord(mask):x}") not in text:  # as `repr` and `tojson` may write it
                masked = masked.replace(escaped, mask)
        unmasked = self.unmask(masked)
        if unmasked == text:
            return RenderedChat(text, masked, self._tokens)
        # The template reacts to a masked character. Its own rendering stands, unless that has other control tokens.
        if all(text.count(token) == masked.count(token) for token in self._tokens):
            return RenderedChat(text, text, self._tokens)
        check_unicode(unmasked)
        return RenderedChat(unmasked, masked, self._tokens)

    def unmask(self, text: str) -> str:
        for character, mask in self._masks.items():
            text = text.replace(mask, character)
        return text

    def _mask_message(self, message: Mapping[str, Any]) -> Any:
        if message["role"] in TRUSTED_ROLES:
            return message
        return self._mask(message, self._for_users if message["role"] == "user" else ())

    def _mask(self, value: Any, allowed: Sequence[str]) -> Any:
        """Masks every string in a value, apart from the `allowed` tokens and the names that templates look up."""
        if isinstance(value, Mapping):
            return {
                key if _is_name(key) else self._mask(key, allowed): (
                    item if key in ("role", "type") and _is_name(item) else self._mask(item, allowed)
                )
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._mask(item, allowed) for item in value]
        if not isinstance(value, str):
            return value
        present = [token for token in allowed if token in value]
        for character, mask in self._masks.items():
            value = value.replace(character, mask)
        for token in present:
            value = value.replace(self._mask(token, ()), token)
        return value


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"the prompt is not valid Unicode at character {error.start}") from None


def _edges(token: str) -> list[str]:
    """Returns the characters to mask: the punctuation at the token's ends, or else its first character."""
    first, last = token.lstrip()[0], token.rstrip()[-1]
    return [character for character in (first, last) if not character.isalnum()] or [first]


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and value.isidentifier()

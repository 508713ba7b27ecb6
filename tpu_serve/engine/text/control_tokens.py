"""Distinguishes the control tokens that a chat template writes from those that a user, tool or document spells out.

A conversation is rendered twice. The second time, the characters that begin and end control tokens are masked in all
untrusted text. A control token that is still intact in that rendering must come from the template or a trusted message,
however the template trims, joins or rewrites the messages.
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

# Matches tokens like <|user|>. DeepSeek's role markers have full-width bars, and are not flagged as special.
WITH_BARS = re.compile(r"<[|\uff5c].+[|\uff5c]>")
BRACKETED = re.compile(r"<.+>|\[.+\]")
FIRST_MASK = 0xDB80  # masks are lone surrogates, which no valid prompt contains


class RenderedChat(NamedTuple):
    """A conversation after the chat template has been applied."""

    text: str
    masked: str  # aligned with `text` character by character, but with control tokens in untrusted parts masked
    control_tokens: frozenset[str]


class ControlTokens:
    """Finds and masks the control tokens of one chat template.

    They are the special tokens, plus the other added tokens that give a conversation its structure in this template.
    """

    def __init__(self, added: Collection[str], special: Collection[str], template: str) -> None:
        self._tokens = frozenset(
            token
            for token in added
            if len(token.strip()) > 1  # a single character cannot be spelled with other tokens
            and (token in special or WITH_BARS.fullmatch(token) or (BRACKETED.fullmatch(token) and token in template))
        )
        edges = sorted({character for token in self._tokens for character in _edge_characters(token)})
        self._masks = {character: chr(FIRST_MASK + index) for index, character in enumerate(edges)}
        self._allowed_for_users = [*USER_SWITCHES, *(tag for tag in USER_TAGS if tag not in special)]

    def render(
        self, render: Callable[[Conversation, Any], str], messages: Conversation, documents: Any
    ) -> RenderedChat:
        """Renders the conversation as it is and with masks. The `render` callback applies the template."""
        text = render(messages, documents)
        check_unicode(text)
        masked_inputs = [self._mask_message(message) for message in messages], self._mask(documents, ())
        if masked_inputs == (messages, documents):
            return RenderedChat(text, text, self._tokens)
        masked = render(*masked_inputs)
        del masked_inputs  # each copy of the largest request can take 64 MiB
        for mask in self._masks.values():
            if (escaped := f"\\u{ord(mask):x}") not in text:  # `repr` and `tojson` may write a mask as an escape
                masked = masked.replace(escaped, mask)
        unmasked = self.unmask(masked)
        if unmasked == text:
            return RenderedChat(text, masked, self._tokens)
        # The template behaves differently when a character is masked. The unmasked rendering is used if both have the
        # same control tokens. Otherwise only the masked rendering can be trusted.
        if all(text.count(token) == masked.count(token) for token in self._tokens):
            return RenderedChat(text, text, self._tokens)
        check_unicode(unmasked)
        return RenderedChat(unmasked, masked, self._tokens)

    def unmask(self, text: str) -> str:
        """Replaces each mask with the character that it stands for."""
        for character, mask in self._masks.items():
            text = text.replace(mask, character)
        return text

    def _mask_message(self, message: Mapping[str, Any]) -> Any:
        if message["role"] in TRUSTED_ROLES:
            return message
        return self._mask(message, self._allowed_for_users if message["role"] == "user" else ())

    def _mask(self, value: Any, allowed: Sequence[str]) -> Any:
        """Masks every string in a value, apart from the `allowed` tokens and the names that templates look up."""
        if isinstance(value, Mapping):
            return {
                key if _is_identifier(key) else self._mask(key, allowed): (
                    item if key in ("role", "type") and _is_identifier(item) else self._mask(item, allowed)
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
    """Refuses text that cannot be encoded as UTF-8, such as text with a lone surrogate."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"the prompt is not valid Unicode at character {error.start}") from None


def _edge_characters(token: str) -> list[str]:
    """Returns the characters to mask: the punctuation at the token's ends, or else its first character."""
    first, last = token.lstrip()[0], token.rstrip()[-1]
    return [character for character in (first, last) if not character.isalnum()] or [first]


def _is_identifier(value: Any) -> bool:
    return isinstance(value, str) and value.isidentifier()

"""Tokens to text, one at a time. What is released is final: whole characters that cannot begin a stop string."""

import itertools
from collections.abc import Sequence, Set

import tokenizers
from tokenizers.decoders import DecodeStream

from tpu_serve.sampling_params import SamplingParams


class ContextDecoder:
    """Decodes tokens as they read after other text. SentencePiece drops the space of a token that comes first.

    One ordinary token stands in for that text. The real context would not do: it may begin or end within a character,
    and a byte-fallback decoder then spoils every byte next to it.
    """

    def __init__(self, core: tokenizers.Tokenizer) -> None:
        pieces = ((token, (core.id_to_token(token) or "").lstrip("▁")) for token in range(core.get_vocab_size()))
        ordinary = (token for token, piece in pieces if piece.isascii() and piece.isalnum())
        self.core, self.context = core, list(itertools.islice(ordinary, 1))
        self._context_length = len(core.decode(self.context, skip_special_tokens=False))
        self._texts: dict[int, str] = {}

    def decode(self, tokens: Sequence[int]) -> str:
        return self.core.decode([*self.context, *tokens], skip_special_tokens=False)[self._context_length :]

    def text_of(self, token: int) -> str:
        if token not in self._texts:
            self._texts[token] = self.decode([token])
        return self._texts[token]


class Detokenizer:
    def __init__(
        self, decoder: ContextDecoder, prompt: Sequence[int], params: SamplingParams, hidden: Set[int]
    ) -> None:
        self._decoder, self._params, self._hidden = decoder, params, hidden
        follows_text = any(token not in hidden for token in prompt)
        self._stream = DecodeStream(decoder.context if follows_text else [], skip_special_tokens=False)
        self._undecoded: list[int] = []
        self._held = ""
        self.stopped_by: str | None = None

    def push(self, token: int, may_stop: bool) -> str:
        if token in self._hidden:
            return ""
        self._undecoded.append(token)
        try:
            text = self._stream.step(self._decoder.core, token)
        except Exception:  # noqa: BLE001  (it has no narrower type for a stray byte that spoils text already given)
            text = self._decoder.decode(self._undecoded)
            self._stream = DecodeStream(self._decoder.context, skip_special_tokens=False)
        if text is None:
            return ""
        self._undecoded.clear()
        return self._release(text, may_stop) if self._params.stop else text

    def finish(self, may_stop: bool) -> str:
        """The rest, with a replacement character for an unfinished one."""
        if self.stopped_by is not None:
            return ""
        released = self._release(self._decoder.decode(self._undecoded), may_stop)
        return released + self._held

    def _release(self, new: str, may_stop: bool) -> str:
        text, stops = self._held + new, self._params.stop
        starts = ((text.find(stop, max(len(self._held) - len(stop) + 1, 0)), stop) for stop in stops)
        matches = [(start + len(stop), start, stop) for start, stop in starts if start >= 0]
        if may_stop and matches:
            end, start, self.stopped_by = min(matches)  # the first to be complete, however the text was split
            self._held = ""
            return text[: end if self._params.include_stop_str_in_output else start]
        earliest = max(len(text) - max(map(len, stops), default=0), 0)
        open_starts = (i for i in range(earliest, len(text)) if any(stop.startswith(text[i:]) for stop in stops))
        safe = next(open_starts, len(text))
        self._held = text[safe:]
        return text[:safe]

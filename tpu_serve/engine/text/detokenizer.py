"""Incremental detokenization: turns generated tokens into text, one token at a time."""

import itertools
from collections.abc import Sequence, Set

import tokenizers
from tokenizers.decoders import DecodeStream

from tpu_serve.sampling_params import SamplingParams


class ContextDecoder:
    """Decodes tokens as they would read after other text, since SentencePiece drops a first token's leading space.

    One ordinary token stands in for the preceding text. The real preceding tokens cannot be used: they may begin or end
    in the middle of a character, and a byte-fallback decoder then corrupts every adjacent byte.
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
        """Returns the text of a single token, and caches it."""
        if token not in self._texts:
            self._texts[token] = self.decode([token])
        return self._texts[token]


class Detokenizer:
    """Streams the text of one sequence, and detects its stop strings. Tokens in `hidden` are left out.

    Returned text is final, so incomplete characters and text that could begin a stop string are held back.
    """

    def __init__(
        self, decoder: ContextDecoder, prompt: Sequence[int], params: SamplingParams, hidden: Set[int]
    ) -> None:
        self._decoder, self._params, self._hidden = decoder, params, hidden
        follows_text = any(token not in hidden for token in prompt)
        self._stream = DecodeStream(decoder.context if follows_text else [], skip_special_tokens=False)
        self._undecoded: list[int] = []
        self._held_back = ""
        self.stopped_by: str | None = None  # the stop string that ended the text

    def push(self, token: int, may_stop: bool) -> str:
        """Adds a token, and returns the text that has become final. Stop strings count only if `may_stop` is set."""
        if token in self._hidden:
            return ""
        self._undecoded.append(token)
        try:
            text = self._stream.step(self._decoder.core, token)
        except Exception:  # noqa: BLE001  (tokenizers raises a bare Exception)
            # A stray byte would change text that was already returned. Decode what is pending, and restart the stream.
            text = self._decoder.decode(self._undecoded)
            self._stream = DecodeStream(self._decoder.context, skip_special_tokens=False)
        if text is None:
            return ""
        self._undecoded.clear()
        return self._release(text, may_stop) if self._params.stop else text

    def finish(self, may_stop: bool) -> str:
        """Returns the remaining text. An incomplete character becomes the replacement character."""
        if self.stopped_by is not None:
            return ""
        released = self._release(self._decoder.decode(self._undecoded), may_stop)
        return released + self._held_back

    def _release(self, new_text: str, may_stop: bool) -> str:
        """Returns the text up to a stop string, or else all of it but a suffix that could begin one."""
        text, stops = self._held_back + new_text, self._params.stop
        starts = ((text.find(stop, max(len(self._held_back) - len(stop) + 1, 0)), stop) for stop in stops)
        matches = [(start + len(stop), start, stop) for start, stop in starts if start >= 0]
        if may_stop and matches:
            # The stop string that ends first wins, however the text was split into tokens.
            end, start, self.stopped_by = min(matches)
            self._held_back = ""
            return text[: end if self._params.include_stop_str_in_output else start]
        earliest = max(len(text) - max(map(len, stops), default=0), 0)
        partial_matches = (i for i in range(earliest, len(text)) if any(stop.startswith(text[i:]) for stop in stops))
        safe_end = next(partial_matches, len(text))
        self._held_back = text[safe_end:]
        return text[:safe_end]

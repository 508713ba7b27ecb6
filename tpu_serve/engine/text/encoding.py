"""Turns a raw prompt or a rendered chat into token ids.

`TextEncoder` keeps control tokens that untrusted text spells from becoming real ones. Underneath it, `_token_spans`
tokenizes a long text in overlapping windows, so that memory stays bounded and the caller can stop early.

Windows are needed because the tokenizers library takes hundreds of bytes for each character of its input. A text cannot
simply be cut, because tokens near a cut depend on what lies beyond it. So each window starts shortly before the
previous one ends. The two are joined at a seam: a stretch, away from both edges, where they found the same tokens.

    previous window  ...............|.....|=====|...........|
    next window                     |.....|=====|...........................
                                           seam   MARGIN

For BPE this gives the tokens of the whole text. A Unigram model may split a long run of one character differently.
"""

import bisect
import itertools
import re
import secrets
import sys
from collections.abc import Iterable, Iterator
from operator import itemgetter

import tokenizers

from tpu_serve.engine.text.control_tokens import RenderedChat
from tpu_serve.errors import RequestError

Span = tuple[int, int, int]  # a token id, and the start and end of its characters in the text

WINDOW, MAX_WINDOW, MARGIN = 2**15, 2**18, 2**11  # in characters

# Many tokenizers put a space before their input, which shifts every token in a run of one character. A window is
# therefore also tried with a different character in front, which absorbs that space.
WINDOW_PREFIXES = ("", "\n", ".")
# How many token boundaries to try as a window's start, since some tokenizers group digits in threes.
MAX_RESTARTS = 3
NOT_SPACE = re.compile(r"\S")


class TextEncoder:
    """Tokenizes text. `raw` and `chat` return at most `stop_at` tokens, and do not read the rest of the text."""

    def __init__(self, core: tokenizers.Tokenizer) -> None:
        self._added = dict(sorted(core.get_added_tokens_decoder().items()))
        self._all_added = "\0".join(token.content for token in self._added.values())
        # `_full` matches all added tokens, while `_plain` below treats them as ordinary text.
        self._full = _with_added_tokens(core, self._added.values())
        self._full.encode_special_tokens = core.encode_special_tokens
        # Whether a tokenizer puts a space before a text can depend on whether an added token precedes it, and on
        # whether that token is normalized. These two stand in for such a token, and no client can guess them.
        self._stand_ins = {normalized: secrets.token_hex(16) for normalized in (False, True)}
        stand_ins = (tokenizers.AddedToken(text, normalized=kind) for kind, text in self._stand_ins.items())
        self._plain = _with_added_tokens(core, stand_ins)

        sample = core.encode("a", add_special_tokens=True)
        text_indices = [index for index, special in enumerate(sample.special_tokens_mask) if not special] or [
            len(sample)
        ]
        self.prefix: list[int] = sample.ids[: text_indices[0]]  # the tokens that add_special_tokens puts around a text
        self.suffix: list[int] = sample.ids[text_indices[-1] + 1 :]

    def raw(self, text: str, stop_at: int) -> list[int]:
        """Tokenizes a prompt in which every added token is trusted."""
        if len(text) <= MAX_WINDOW:
            # Unlike `encode`, the batch methods release the GIL.
            return self._full.encode_batch_fast([text])[0].ids[:stop_at]
        return [token for token, _, _ in itertools.islice(_token_spans(self._full, text), stop_at)]

    def chat(self, chat: RenderedChat, stop_at: int) -> list[int]:
        """Tokenizes a chat, keeping untrusted control tokens as plain text.

        The trusted added tokens divide the text into runs. A run that has an untrusted control token is tokenized
        again, without added tokens.
        """
        # This fast path avoids computing the tokens' offsets, which would double the time.
        if len(chat.text) <= MAX_WINDOW:
            ordinary = self.raw(chat.text, sys.maxsize)
            if all(self._all_uses_trusted(token, ordinary, chat) for token in self._added.keys() & set(ordinary)):
                return ordinary[:stop_at]
        tokens: list[int] = []
        run_index, run_start, stand_in, untrusted = 0, 0, "", False

        def end_run(end: int, strip: bool) -> None:
            if untrusted:
                text = chat.text[run_start:end]
                plain = self._as_text(stand_in, text.rstrip() if strip else text, chat.control_tokens)
                tokens[run_index:] = itertools.islice(plain, stop_at - run_index)

        for token, start, end in _token_spans(self._full, chat.text):
            if len(tokens) >= stop_at:
                return tokens[:stop_at]
            if added := self._added.get(token):
                content = added.content
                if content not in chat.control_tokens or content in chat.masked[start:end]:
                    end_run(start, added.lstrip)
                    run_index, run_start, untrusted = len(tokens) + 1, end, False
                    stand_in = self._stand_ins[added.normalized]
                elif not untrusted:
                    untrusted = self._spells(chat.text[start:end], content)
            tokens.append(token)
        end_run(len(chat.text), strip=False)
        return tokens[:stop_at]

    def _all_uses_trusted(self, token: int, tokens: list[int], chat: RenderedChat) -> bool:
        """Returns whether counting alone proves that no untrusted text produced this added token.

        Counting works only for a token that is matched wherever its text appears. Then the trusted occurrences account
        for all of them if the two counts are equal.
        """
        added = self._added[token]
        if added.content not in chat.control_tokens:
            return True
        if added.normalized or added.single_word or self._all_added.count(added.content) > 1:
            return False
        return tokens.count(token) == chat.masked.count(added.content)

    def _as_text(self, stand_in: str, text: str, control_tokens: frozenset[str]) -> Iterator[int]:
        """Tokenizes text so that no control token results. `stand_in` represents the added token before it."""
        text = stand_in + text
        for token, start, end in itertools.islice(_token_spans(self._plain, text), bool(stand_in), None):
            added = self._added.get(token)
            if added and added.content in control_tokens and self._spells(text[start:end], added.content):
                # The model's own vocabulary has the token too, as a Unigram model's does.
                yield from (piece.id for character in added.content for piece in self._plain.model.tokenize(character))
            else:
                yield token

    def _spells(self, text: str, token: str) -> bool:
        """Returns whether the normalized text contains the token. It does not if the token replaced unknown text."""
        if token in text or not (normalizer := self._plain.normalizer):
            return token in text
        return normalizer.normalize_str(token).strip("▁ ") in normalizer.normalize_str(text)


def _with_added_tokens(core: tokenizers.Tokenizer, added: Iterable[tokenizers.AddedToken]) -> tokenizers.Tokenizer:
    """Returns a tokenizer that shares the vocabulary of `core`, and has no post-processor."""
    copy = tokenizers.Tokenizer(core.model)
    copy.normalizer, copy.pre_tokenizer = core.normalizer, core.pre_tokenizer
    copy.add_tokens(list(added))
    return copy


def _token_spans(core: tokenizers.Tokenizer, text: str) -> Iterator[Span]:
    """Yields the tokens of the text. `core` must have no post-processor, which would trim their offsets."""
    prefix, start, yielded_to = "", 0, 0
    end = _window_end(text, WINDOW)
    window = _encode_window(core, text, prefix, start, end)
    while end < len(text):
        seam, next_end = (end - MARGIN * 3 // 2, end - MARGIN), _window_end(text, end + WINDOW)
        expected = _between(window, *seam)
        restarts = sorted({span[1] for span in _between(window, end - 2 * MARGIN, seam[0])})[:MAX_RESTARTS]
        for next_start, next_prefix in itertools.product(restarts if expected else (), WINDOW_PREFIXES):
            next_window = _encode_window(core, text, next_prefix, next_start, next_end)
            if _between(next_window, *seam) == expected:
                yield from _between(window, yielded_to, seam[0])
                window, prefix, start, yielded_to = next_window, next_prefix, next_start, seam[0]
                break
        else:  # there is no seam here, so the window grows
            if next_end - start > MAX_WINDOW:
                raise RequestError(
                    f"the prompt cannot be tokenized: after character {yielded_to}, the tokenizer reads "
                    f"{end - yielded_to} characters as one unit; shorten that run of characters"
                )
            window = _encode_window(core, text, prefix, start, next_end)
        end = next_end
    yield from _between(window, yielded_to, len(text) + 1)


def _window_end(text: str, end: int) -> int:
    """Moves the end past a long run of whitespace, whose tokens can depend on what follows the run."""
    if text[end - MARGIN : end].isspace() and (after := NOT_SPACE.search(text, end, end + WINDOW)):
        return after.start() + MARGIN
    return end


def _encode_window(core: tokenizers.Tokenizer, text: str, prefix: str, start: int, end: int) -> list[Span]:
    """Tokenizes `prefix + text[start:end]`, and returns spans with offsets into the whole text."""
    (encoding,) = core.encode_batch([prefix + text[start:end]])  # unlike `encode`, this releases the GIL
    shift = start - len(prefix)
    return [(token, a + shift, b + shift) for token, (a, b) in zip(encoding.ids, encoding.offsets, strict=True)]


def _between(window: list[Span], start: int, end: int) -> list[Span]:
    """Returns the tokens that start in this range of characters."""
    first, last = (bisect.bisect_left(window, position, key=itemgetter(1)) for position in (start, end))
    return window[first:last]

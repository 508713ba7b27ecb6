"""Turns a raw prompt or a rendered chat into token ids."""

import itertools
import secrets
import sys
from collections.abc import Iterable, Iterator

import tokenizers

from tpu_serve.engine.text.control_tokens import RenderedChat
from tpu_serve.engine.text.windows import LONGEST_WINDOW, spans


class TextEncoder:
    """Both methods return no more than `stop_at` tokens, and do not read the rest of the text."""

    def __init__(self, core: tokenizers.Tokenizer) -> None:
        self._added = dict(sorted(core.get_added_tokens_decoder().items()))
        self._all_added = "\0".join(token.content for token in self._added.values())
        self._whole = _with_added_tokens(core, self._added.values())
        self._whole.encode_special_tokens = core.encode_special_tokens
        # Whether a tokenizer puts a space before a text can depend on whether an added token precedes it, and on
        # whether that token is normalized. These two stand in for such a token, and no client can guess them.
        self._stand_ins = {normalized: secrets.token_hex(16) for normalized in (False, True)}
        stand_ins = (tokenizers.AddedToken(text, normalized=kind) for kind, text in self._stand_ins.items())
        self._plain = _with_added_tokens(core, stand_ins)

        sample = core.encode("a", add_special_tokens=True)
        own = [index for index, special in enumerate(sample.special_tokens_mask) if not special] or [len(sample)]
        self.prefix: list[int] = sample.ids[: own[0]]  # what add_special_tokens puts around a text
        self.suffix: list[int] = sample.ids[own[-1] + 1 :]

    def raw(self, text: str, stop_at: int) -> list[int]:
        if len(text) <= LONGEST_WINDOW:
            return self._whole.encode_batch_fast([text])[0].ids[:stop_at]  # unlike `encode`, it lets other threads run
        return [token for token, _, _ in itertools.islice(spans(self._whole, text), stop_at)]

    def chat(self, chat: RenderedChat, stop_at: int) -> list[int]:
        """Tokenizes as `raw` does, but redoes each run between added tokens that has an untrusted control token."""
        if len(chat.text) <= LONGEST_WINDOW:  # finding where the tokens lie would take as long again
            ordinary = self.raw(chat.text, sys.maxsize)
            if all(self._are_trusted(token, ordinary, chat) for token in self._added.keys() & set(ordinary)):
                return ordinary[:stop_at]
        tokens: list[int] = []
        run_index, run_start, stand_in, untrusted = 0, 0, "", False

        def end_run(end: int, strip: bool) -> None:
            if untrusted:
                text = chat.text[run_start:end]
                plain = self._as_text(stand_in, text.rstrip() if strip else text, chat.control_tokens)
                tokens[run_index:] = itertools.islice(plain, stop_at - run_index)

        for token, start, end in spans(self._whole, chat.text):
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

    def _are_trusted(self, token: int, tokens: list[int], chat: RenderedChat) -> bool:
        """Whether counting alone shows that no untrusted text spells this added token.

        That needs a token which is matched wherever its text stands, so that the template's own account for them all.
        """
        added = self._added[token]
        if added.content not in chat.control_tokens:
            return True
        if added.normalized or added.single_word or self._all_added.count(added.content) > 1:
            return False
        return tokens.count(token) == chat.masked.count(added.content)

    def _as_text(self, stand_in: str, text: str, control_tokens: frozenset[str]) -> Iterator[int]:
        text = stand_in + text
        for token, start, end in itertools.islice(spans(self._plain, text), bool(stand_in), None):
            added = self._added.get(token)
            if added and added.content in control_tokens and self._spells(text[start:end], added.content):
                # The model's own vocabulary has the token too, as a Unigram model's does.
                yield from (piece.id for character in added.content for piece in self._plain.model.tokenize(character))
            else:
                yield token

    def _spells(self, text: str, token: str) -> bool:
        """Whether the text is the token, once normalized. That is not so where the token stands for unknown text."""
        if token in text or not (normalizer := self._plain.normalizer):
            return token in text
        return normalizer.normalize_str(token).strip("▁ ") in normalizer.normalize_str(text)


def _with_added_tokens(core: tokenizers.Tokenizer, added: Iterable[tokenizers.AddedToken]) -> tokenizers.Tokenizer:
    """Returns a tokenizer that shares the vocabulary of `core`, and has no post-processor."""
    copy = tokenizers.Tokenizer(core.model)
    copy.normalizer, copy.pre_tokenizer = core.normalizer, core.pre_tokenizer
    copy.add_tokens(list(added))
    return copy

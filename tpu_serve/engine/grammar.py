"""Structured outputs. Each kind becomes a Lark grammar, which llguidance turns into a mask for every next token."""

import json
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from tpu_serve.engine.reasoning import CLOSE, OPEN, ReasoningState
from tpu_serve.engine.text.tokenizer import Tokenizer
from tpu_serve.errors import RequestError
from tpu_serve.sampling_params import StructuredOutputsParams

T = TypeVar("T")

JSON_WHITESPACE = r"[ \n\t]{1,40}"  # without a bound, a small model can indent until max_tokens
# Grammars are applied on the engine's thread, where their time delays every request. A usual token takes 0.1 ms.
BURST_SECONDS, SECONDS_PER_TOKEN = 0.5, 0.005  # an output that takes more fails
CALL_SECONDS_PER_STEP = 0.02  # a call that takes more has fewer of its sequences decoded
TOO_SLOW = "it takes too long to follow; make it less ambiguous"
LIMITS = LLParserLimits(initial_lexer_fuel=2**22, verbose_errors=False)  # enough for 2^20 characters of choices


def lark_of(wanted: StructuredOutputsParams) -> str:
    if wanted.regex is not None:
        return f"start: /{regex_to_lark(wanted.regex, use_ascii='dw')}/"  # as in JSON schemas
    if wanted.choice is not None:  # as one terminal, since the parser takes quadratic time over a rule's alternatives
        return "start: CHOICE\nCHOICE: " + " | ".join(map(_literal, wanted.choice))
    if wanted.grammar is not None:
        try:
            return any_to_lark(wanted.grammar)
        except Exception as error:  # noqa: BLE001  (the converter has no type of its own)
            raise RequestError(f"the grammar is neither Lark, with a start rule, nor valid GBNF: {error}") from None
    return f"start: {json_rule({'type': 'object'} if wanted.json is None else wanted.json)}"


def json_rule(schema: str | Mapping[str, Any]) -> str:
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        text = json.dumps({"x-guidance": {"whitespace_pattern": JSON_WHITESPACE}, **parsed}, ensure_ascii=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"the JSON schema is not a JSON object: {error}") from None
    return f"%json {text}"


def nested_rule(lark: str) -> str:
    return f"%lark {{\n{lark}\n}}"


def tag_rule(tag: str, tokenizer: Tokenizer) -> str:
    """To llguidance, a token such as <think> is no text, and matches only by its id."""
    return f"<[{tokenizer.added_tokens[tag]}]>" if tag in tokenizer.added_tokens else _literal(tag)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@dataclass
class GrammarBudget:
    """All sequences of a call share it, so that `n` does not multiply the time that a grammar takes from others."""

    seconds_in_step: float = 0.0
    overrun: bool = False  # once one output has been too slow, all of them fail


class Guide:
    """Follows one output through its grammar."""

    def __init__(self, matcher: LLMatcher, first_mask: bytes, budget: GrammarBudget) -> None:
        self.budget, self._matcher, self._seconds_left = budget, matcher.deep_copy(), BURST_SECONDS
        self._first_mask = first_mask
        self._mask: bytes | None = first_mask

    def prepare(self) -> bool:
        """Computes the next mask if the call has time left in this step, and returns whether it is ready."""
        if self._mask is None and self.budget.seconds_in_step >= CALL_SECONDS_PER_STEP:
            return False
        return bool(self.mask())

    def mask(self) -> bytes:
        if self._mask is None:  # after an overrun any will do, as its token is refused
            self._mask = self._first_mask if self.budget.overrun else self._timed(self._matcher.compute_bitmask)
        return self._mask

    def accept(self, token: int) -> bool:
        """Whether the output is now complete. RequestError means that it never can be."""
        if self.budget.overrun:
            raise _unenforceable(TOO_SLOW)
        self._mask, self._seconds_left = None, min(self._seconds_left + SECONDS_PER_TOKEN, BURST_SECONDS)
        if not self._timed(lambda: self._matcher.consume_token(token)):
            raise _unenforceable(self._matcher.get_error())
        if self._matcher.is_stopped() and not self._matcher.is_accepting():
            raise _unenforceable("it leads to a dead end")
        return self._matcher.is_stopped()

    def _timed(self, work: Callable[[], T]) -> T:
        began = time.thread_time()
        result = work()
        seconds = time.thread_time() - began
        self._seconds_left -= seconds
        self.budget.seconds_in_step += seconds
        self.budget.overrun |= self._seconds_left < 0
        return result


class Grammars:
    """Compiling takes milliseconds, so nothing is cached, and there is no cache to grow."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_tokens = tokenizer, vocab_size, end_tokens

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        """Built on first use, which takes a second or two."""
        core = self._tokenizer.core
        size = max(self._vocab_size, max(core.get_vocab().values()) + 1)
        try:
            return LLTokenizer(core.to_str(), n_vocab=size, eos_token=sorted(self._end_tokens) or None)
        except ValueError as error:
            raise RequestError(f"llguidance cannot read this model's tokenizer: {error}") from None

    def matcher(self, wanted: StructuredOutputsParams, thought: ReasoningState) -> LLMatcher:
        try:
            answer = lark_of(wanted)
            alone = self._compile(answer)  # first, so that an error speaks of the caller's own lines
        except UnicodeEncodeError:
            raise RequestError("the structured output is not valid Unicode") from None
        return alone if thought is ReasoningState.NONE else self._compile(self._after_thought(answer, thought))

    def _after_thought(self, answer: str, thought: ReasoningState) -> str:
        opening, closing = (tag_rule(tag, self._tokenizer) for tag in (OPEN, CLOSE))
        if CLOSE in self._tokenizer.added_tokens:
            rest = f"rest: TEXT {closing}\nTEXT: /(?s:.*)/ & ~/(?s:.*){regex_to_lark(CLOSE)}(?s:.*)/"
        else:
            rest = f"rest[lazy]: /(?s:.*)/ {closing}"
        opening = f'("\\n"? {opening})'
        start = f"({opening} rest GAP?)?" if thought is ReasoningState.OPTIONAL else f"{opening}? rest GAP?"
        return f"start: {start} answer\n{rest}\nGAP: /\\n{{1,2}}/\nanswer: {nested_rule(answer)}"

    def _compile(self, lark: str) -> LLMatcher:
        if any(token in lark for token in self._tokenizer.added_tokens):
            # llguidance would force the added token for that text, and then refuse it for not being text.
            lark += '\n%llguidance {"no_forcing": true}'
        matcher = LLMatcher(self.vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0, limits=LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()  # shows whether anything can match
        if matcher.is_error():
            raise _unenforceable(matcher.get_error())
        return matcher


def _unenforceable(reason: str) -> RequestError:
    reason = reason.replace("NoExtensionBias", "no text matches it").removesuffix("<non-verbose/>")
    reason = reason.replace("consider making", "put a long list of alternatives in one TERMINAL, or consider making")
    return RequestError(f"the structured output cannot be enforced: {' '.join(reason.split())[:300]}")

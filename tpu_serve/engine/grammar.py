"""Structured outputs. Each constraint becomes a Lark grammar, from which llguidance computes the allowed tokens."""

import json
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from tpu_serve.engine.reasoning import CLOSE_TAG, OPEN_TAG, ReasoningState
from tpu_serve.engine.text.tokenizer import Tokenizer
from tpu_serve.errors import RequestError
from tpu_serve.sampling_params import StructuredOutputsParams

T = TypeVar("T")

JSON_WHITESPACE = r"[ \n\t]{1,40}"  # without a bound, a small model can indent until max_tokens
# Grammars are applied on the engine's thread, where their time delays every request. A typical token takes 0.1 ms.
# Applying a grammar may take 5 ms per token on average, with bursts of up to 0.5 s. A slower output fails.
BURST_SECONDS, SECONDS_PER_TOKEN = 0.5, 0.005
# Once an API call has spent this long on masks in one step, its remaining sequences wait for a later step.
CALL_SECONDS_PER_STEP = 0.02
TOO_SLOW = "it takes too long to follow; make it less ambiguous"
# The lexer gets enough fuel for a list of choices with 2^20 characters in total.
LIMITS = LLParserLimits(initial_lexer_fuel=2**22, verbose_errors=False)


def lark_of(constraint: StructuredOutputsParams) -> str:
    """Returns the Lark grammar of a structured-output constraint."""
    if constraint.regex is not None:
        # `\d` and `\w` match only ASCII, as they do in JSON schemas.
        return f"start: /{regex_to_lark(constraint.regex, use_ascii='dw')}/"
    if constraint.choice is not None:
        # The choices form one terminal, because the parser takes quadratic time in a rule's alternatives.
        return "start: CHOICE\nCHOICE: " + " | ".join(map(_literal, constraint.choice))
    if constraint.grammar is not None:
        try:
            return any_to_lark(constraint.grammar)
        except Exception as error:  # noqa: BLE001  (the converter raises no specific type)
            raise RequestError(f"the grammar is neither Lark, with a start rule, nor valid GBNF: {error}") from None
    schema = {"type": "object"} if constraint.json is None else constraint.json
    return f"start: {json_rule(schema)}"


def json_rule(schema: str | Mapping[str, Any]) -> str:
    """Returns a Lark expression that matches JSON following the schema."""
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        text = json.dumps({"x-guidance": {"whitespace_pattern": JSON_WHITESPACE}, **parsed}, ensure_ascii=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"the JSON schema is not a JSON object: {error}") from None
    return f"%json {text}"


def nested_rule(lark: str) -> str:
    """Wraps a whole grammar as an expression that another grammar can use."""
    return f"%lark {{\n{lark}\n}}"


def tag_rule(tag: str, tokenizer: Tokenizer) -> str:
    """Returns a Lark expression for a tag such as <think>. llguidance matches added tokens by id, not as text."""
    return f"<[{tokenizer.added_tokens[tag]}]>" if tag in tokenizer.added_tokens else _literal(tag)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@dataclass
class GrammarBudget:
    """Tracks the time that one API call spends on its grammar.

    All sequences of the call share it, so that `n` does not multiply the time taken from other requests.
    """

    seconds_in_step: float = 0.0
    overrun: bool = False  # set when one sequence has been too slow, which fails all of them


class Guide:
    """Tracks one sequence's position in its grammar, and computes the mask of tokens that may come next."""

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
        """Returns the bitmask of allowed next tokens, computing it if necessary."""
        if self._mask is None:
            # After an overrun any mask will do, because `accept` refuses the token sampled with it.
            self._mask = self._first_mask if self.budget.overrun else self._timed(self._matcher.compute_bitmask)
        return self._mask

    def accept(self, token: int) -> bool:
        """Advances by one token, and returns whether the output is complete.

        Raises `RequestError` if the output can never be completed, or if the grammar is too slow.
        """
        if self.budget.overrun:
            raise _enforcement_error(TOO_SLOW)
        self._mask, self._seconds_left = None, min(self._seconds_left + SECONDS_PER_TOKEN, BURST_SECONDS)
        if not self._timed(lambda: self._matcher.consume_token(token)):
            raise _enforcement_error(self._matcher.get_error())
        if self._matcher.is_stopped() and not self._matcher.is_accepting():
            raise _enforcement_error("it leads to a dead end")
        return self._matcher.is_stopped()

    def _timed(self, work: Callable[[], T]) -> T:
        """Runs `work`, and charges its CPU time to this sequence and to the call's budget."""
        start = time.thread_time()
        result = work()
        seconds = time.thread_time() - start
        self._seconds_left -= seconds
        self.budget.seconds_in_step += seconds
        self.budget.overrun |= self._seconds_left < 0
        return result


class Grammars:
    """Compiles constraints into llguidance matchers. Compiling takes milliseconds, so nothing is cached."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_tokens = tokenizer, vocab_size, end_tokens

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        """The tokenizer in llguidance's form. It is built on first use, which takes a second or two."""
        core = self._tokenizer.core
        size = max(self._vocab_size, max(core.get_vocab().values()) + 1)
        try:
            return LLTokenizer(core.to_str(), n_vocab=size, eos_token=sorted(self._end_tokens) or None)
        except ValueError as error:
            raise RequestError(f"llguidance cannot read this model's tokenizer: {error}") from None

    def matcher(self, constraint: StructuredOutputsParams, reasoning: ReasoningState) -> LLMatcher:
        """Compiles a constraint. If the output may begin with reasoning, only what follows it is constrained."""
        try:
            answer = lark_of(constraint)
            # This is always compiled first, so that the line numbers in an error refer to the caller's own grammar.
            answer_only = self._compile(answer)
        except UnicodeEncodeError:
            raise RequestError("the structured output is not valid Unicode") from None
        if reasoning is ReasoningState.NONE:
            return answer_only
        return self._compile(self._after_reasoning(answer, reasoning))

    def _after_reasoning(self, answer: str, reasoning: ReasoningState) -> str:
        """Returns a grammar that allows any reasoning up to the closing tag, followed by the `answer` grammar."""
        opening, closing = (tag_rule(tag, self._tokenizer) for tag in (OPEN_TAG, CLOSE_TAG))
        if CLOSE_TAG in self._tokenizer.added_tokens:
            rest = f"rest: TEXT {closing}\nTEXT: /(?s:.*)/ & ~/(?s:.*){regex_to_lark(CLOSE_TAG)}(?s:.*)/"
        else:
            rest = f"rest[lazy]: /(?s:.*)/ {closing}"
        opening = f'("\\n"? {opening})'
        start = f"({opening} rest GAP?)?" if reasoning is ReasoningState.OPTIONAL else f"{opening}? rest GAP?"
        return f"start: {start} answer\n{rest}\nGAP: /\\n{{1,2}}/\nanswer: {nested_rule(answer)}"

    def _compile(self, lark: str) -> LLMatcher:
        if any(token in lark for token in self._tokenizer.added_tokens):
            # When the grammar requires text that spells an added token, llguidance would force that token and then
            # reject it for not being text.
            lark += '\n%llguidance {"no_forcing": true}'
        matcher = LLMatcher(self.vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0, limits=LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()  # fails if no text can match
        if matcher.is_error():
            raise _enforcement_error(matcher.get_error())
        return matcher


def _enforcement_error(reason: str) -> RequestError:
    """Returns an error for the user, with llguidance's message reworded and shortened."""
    reason = reason.replace("NoExtensionBias", "no text matches it").removesuffix("<non-verbose/>")
    reason = reason.replace("consider making", "put a long list of alternatives in one TERMINAL, or consider making")
    return RequestError(f"the structured output cannot be enforced: {' '.join(reason.split())[:300]}")

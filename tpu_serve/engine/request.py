"""What a caller has asked for, once it has been checked. Its completions share it."""

import hashlib
from collections.abc import Set
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

import numpy as np
from jaxtyping import Int16
from llguidance import LLMatcher

from tpu_serve.engine.drafts import Lookup
from tpu_serve.engine.grammar import GrammarBudget, Guide
from tpu_serve.engine.images import PromptImage, position_shifts
from tpu_serve.engine.reasoning import ReasoningState
from tpu_serve.engine.text.detokenizer import Detokenizer
from tpu_serve.engine.text.tokenizer import Tokenizer
from tpu_serve.errors import RequestError, TpuServeError
from tpu_serve.outputs import CompletionOutput, Logprob, RequestOutput
from tpu_serve.sampling_params import SamplingParams
from tpu_serve.scheduling.sequence import Sequence


@dataclass(eq=False, kw_only=True, repr=False)
class Request:
    id: str
    text: str | None
    prompt: list[int]
    params: SamplingParams
    seed: int
    max_tokens: int
    end_tokens: Set[int]
    hidden_tokens: Set[int]  # left out of the text
    tokenizer: Tokenizer | None
    matcher: LLMatcher | None  # at the start of the output
    reasoning: ReasoningState
    cache_salt: bytes
    images: list[PromptImage]
    started_at: float | None = None  # when it was first scheduled
    error: TpuServeError | None = None  # why a completion failed

    def __post_init__(self) -> None:
        self.prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        if self.params.prompt_logprobs is not None:
            self.prompt_logprobs = [None]
        self.extra_hash_keys = {image.span.start: image.digest for image in self.images}
        self.position_shifts = position_shifts(self.images, len(self.prompt)) if self.images else None


_is_finished = attrgetter("finished")


class Generation:
    """It is apart from the request so that there is no cycle, which would keep images until a full collection."""

    def __init__(self, request: Request, grammar_budget: GrammarBudget | None = None) -> None:
        self.request = request
        self.completions = [Completion(request, index) for index in range(request.params.n)]
        if request.matcher:
            first_mask, grammar_budget = request.matcher.compute_bitmask(), grammar_budget or GrammarBudget()
            for completion in self.completions:
                completion.guide = Guide(request.matcher, first_mask, grammar_budget)

    @property
    def finished(self) -> bool:
        return all(map(_is_finished, self.completions))

    def take_output(self) -> RequestOutput:
        """What was generated since the last call, for each completion that has something new."""
        outputs = [completion.take_output() for completion in self.completions if completion.has_news]
        request, cached = self.request, self.completions[0].cached_tokens or 0
        scored = request.prompt_logprobs if len(request.prompt_logprobs or ()) == len(request.prompt) else None
        return RequestOutput(request.id, request.text, request.prompt, scored, outputs, self.finished, cached)


class Completion(Sequence):
    def __init__(self, request: Request, index: int) -> None:
        most_tokens = len(request.prompt) + request.max_tokens
        super().__init__(request.prompt, request.cache_salt, request.extra_hash_keys, most_tokens)
        self.request, self.index, self.seed = request, index, _seed(request.seed, index)
        self.draw: bytes | None = None  # its sampling settings, as a step wants them
        self.lookup: Lookup | None = None  # if it gets drafts
        self.guide: Guide | None = None  # if it follows a grammar
        self._detokenizer = request.tokenizer and Detokenizer(
            request.tokenizer.in_context, request.prompt, request.params, request.hidden_tokens
        )
        self._news = CompletionOutput(index)
        if request.params.logprobs is not None:
            self._news.cumulative_logprob, self._news.logprobs = 0.0, []
        self.has_news, self.generated = False, 0

    @property
    def finished(self) -> bool:
        return self._news.finish_reason is not None

    @property
    def unscored(self) -> range:
        """The positions whose logits the prompt's log-probabilities still need. The first completion supplies them."""
        scored = self.request.prompt_logprobs
        if scored is None or self.index:
            return range(0)
        return range(len(scored) - 1, len(self.request.prompt) - 1)

    @property
    def skippable(self) -> int:
        return self.unscored.start if self.unscored else super().skippable

    def append(self, token: int, logprobs: dict[int, Logprob] | None) -> None:
        request, params, news = self.request, self.request.params, self._news
        try:
            is_complete = self.guide and self.guide.accept(token)
        except RequestError as error:
            self.fail(error)
            return
        if not self.generated:  # until now it shared the prompt with the request's other completions
            self.tokens = self.tokens.copy()
        self.tokens.append(token)
        self.generated += 1
        news.token_ids.append(token)
        self.has_news = True
        if logprobs and news.logprobs is not None:
            news.logprobs.append(logprobs)
            news.cumulative_logprob = (news.cumulative_logprob or 0.0) + logprobs[token].logprob

        is_end = token in request.end_tokens and not params.ignore_eos
        is_stop = is_end or token in params.stop_token_ids
        if self._detokenizer and (params.include_stop_str_in_output or not is_stop):
            news.text += self._detokenizer.push(token, self.generated > params.min_tokens)
        if is_stop:
            self.finish("stop", None if is_end else token)
        elif is_complete:
            self.finish("stop")
        elif self.generated == request.max_tokens or (self._detokenizer and self._detokenizer.stopped_by):
            self.finish("length")

    def set_routes(self, routes: Int16[np.ndarray, "tokens layers top_k"]) -> None:
        self._news.routed_experts = routes

    def release(self) -> None:
        """Drops what only generating needs, since a finished completion is kept until its whole call has ended."""
        self.tokens, self.page_keys, self.lookup = [], [], None

    def fail(self, error: TpuServeError) -> None:
        self.request.error = error
        self.finish("error", str(error))

    def finish(self, reason: Literal["stop", "length", "error"], stop_reason: int | str | None = None) -> None:
        """A stop string in the text overrules the reason that is given."""
        news = self._news
        if self._detokenizer:
            news.text += self._detokenizer.finish(self.generated > self.request.params.min_tokens)
            if self._detokenizer.stopped_by:
                reason, stop_reason = "stop", self._detokenizer.stopped_by
        news.finish_reason, news.stop_reason, self.has_news = reason, stop_reason, True

    def take_output(self) -> CompletionOutput:
        news = self._news
        logprobs: list[dict[int, Logprob]] | None = None if news.logprobs is None else []
        ending = (news.finish_reason, news.stop_reason)
        self._news = CompletionOutput(news.index, "", [], news.cumulative_logprob, logprobs, *ending)
        self.has_news = False
        return news


def _seed(seed: int, index: int) -> int:
    """The first completion has the request's seed. The others' are hashed, so that nearby seeds share no completion."""
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (seed % 2**64, index), digest_size=8).digest()) if index else seed

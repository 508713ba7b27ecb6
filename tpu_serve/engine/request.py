"""A request and its completions: what has been generated, when it ends, and what has been handed out."""

from collections.abc import Set
from dataclasses import dataclass, replace
from typing import Literal

from llguidance import LLMatcher

from tpu_serve.engine.detokenizer import Detokenizer
from tpu_serve.engine.grammar import Guide
from tpu_serve.engine.images import PromptImage, position_shifts
from tpu_serve.engine.reasoning import Thought
from tpu_serve.engine.scheduler import Sequence
from tpu_serve.engine.tokenizer import Tokenizer
from tpu_serve.errors import RequestError, TpuServeError
from tpu_serve.outputs import CompletionOutput, Logprob, RequestOutput
from tpu_serve.sampling_params import SamplingParams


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
    thought: Thought
    cache_salt: bytes
    images: list[PromptImage]
    started_at: float | None = None  # when it was first scheduled
    error: TpuServeError | None = None  # why a completion failed

    def __post_init__(self) -> None:
        self.prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        if self.params.prompt_logprobs is not None:
            self.prompt_logprobs = [None]
        self.image_marks = {image.span.start: image.digest for image in self.images}
        self.position_shifts = position_shifts(self.images, len(self.prompt)) if self.images else None
        self.completions = [Completion(self, index) for index in range(self.params.n)]

    @property
    def finished(self) -> bool:
        return all(completion.finished for completion in self.completions)

    @property
    def has_news(self) -> bool:
        return any(completion.has_news for completion in self.completions)

    def take_output(self) -> RequestOutput:
        """What was generated since the last call, for each completion that has something new."""
        outputs = [completion.take_output() for completion in self.completions if completion.has_news]
        scored = self.prompt_logprobs if len(self.prompt_logprobs or ()) == len(self.prompt) else None
        cached = self.completions[0].cached_tokens or 0
        return RequestOutput(self.id, self.text, self.prompt, scored, outputs, self.finished, cached)


class Completion(Sequence):
    def __init__(self, request: Request, index: int) -> None:
        super().__init__(list(request.prompt), request.cache_salt, request.image_marks)
        self.request, self.seed = request, request.seed + index
        self.guide = Guide(request.matcher) if request.matcher else None
        self._detokenizer = request.tokenizer and Detokenizer(
            request.tokenizer.core, request.prompt, request.params, request.hidden_tokens
        )
        self._news = CompletionOutput(index)
        if request.params.logprobs is not None:
            self._news.cumulative_logprob, self._news.logprobs = 0.0, []
        self.has_news = False

    @property
    def finished(self) -> bool:
        return self._news.finish_reason is not None

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def unscored(self) -> range:
        """The positions whose logits the prompt's log-probabilities still need. The first completion supplies them."""
        scored = self.request.prompt_logprobs
        if scored is None or self._news.index:
            return range(0)
        return range(len(scored) - 1, len(self.request.prompt) - 1)

    @property
    def skippable(self) -> int:
        return self.unscored.start if self.unscored else super().skippable

    def append(self, token: int, logprobs: dict[int, Logprob] | None) -> None:
        request, params, news = self.request, self.request.params, self._news
        self.tokens.append(token)
        news.token_ids.append(token)
        self.has_news = True
        if logprobs and news.logprobs is not None:
            news.logprobs.append(logprobs)
            news.cumulative_logprob = (news.cumulative_logprob or 0.0) + logprobs[token].logprob

        is_end = token in request.end_tokens and not params.ignore_eos
        is_stop = is_end or token in params.stop_token_ids
        if self._detokenizer and (params.include_stop_str_in_output or not is_stop):
            news.text += self._detokenizer.push(token, self.generated > params.min_tokens)
        try:
            is_complete = self.guide and self.guide.accept(token)
        except RequestError as error:
            self.fail(error)
            return
        if is_stop:
            self.finish("stop", None if is_end else token)
        elif is_complete:
            self.finish("stop")
        elif self.generated == request.max_tokens or (self._detokenizer and self._detokenizer.stopped_by):
            self.finish("length")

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
        self._news = replace(news, text="", token_ids=[], logprobs=None if news.logprobs is None else [])
        self.has_news = False
        return news

"""A request inside the engine: its checked inputs, and the completions that are generated for it."""

import hashlib
from collections.abc import Set
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

import numpy as np
from jaxtyping import Int16
from llguidance import LLMatcher

from tpu_serve.engine.grammar import GrammarBudget, Guide
from tpu_serve.engine.images import PromptImage, position_shifts
from tpu_serve.engine.reasoning import ReasoningState
from tpu_serve.engine.speculation import NgramProposer
from tpu_serve.engine.text.detokenizer import Detokenizer
from tpu_serve.engine.text.tokenizer import Tokenizer
from tpu_serve.errors import RequestError, TpuServeError
from tpu_serve.outputs import CompletionOutput, Logprob, RequestOutput
from tpu_serve.sampling_params import SamplingParams
from tpu_serve.scheduling.sequence import Sequence


@dataclass(eq=False, kw_only=True, repr=False)
class Request:
    """One prompt with its sampling parameters, tokenized and validated. Its `n` completions share it."""

    id: str
    text: str | None
    prompt: list[int]
    params: SamplingParams
    seed: int
    max_tokens: int
    end_tokens: Set[int]
    hidden_tokens: Set[int]  # special tokens that are left out of the output text
    tokenizer: Tokenizer | None
    matcher: LLMatcher | None  # the grammar's state before the first output token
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
    """A request together with its completions. It is what a caller adds to the engine, and takes outputs from.

    If `Request` held the completions itself, that reference cycle would keep images alive until a full collection.
    """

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
        """Returns what was generated since the last call, for each completion that has new output."""
        outputs = [completion.take_output() for completion in self.completions if completion.has_new_output]
        request, cached = self.request, self.completions[0].cached_tokens or 0
        scored = request.prompt_logprobs if len(request.prompt_logprobs or ()) == len(request.prompt) else None
        return RequestOutput(request.id, request.text, request.prompt, scored, outputs, self.finished, cached)


class Completion(Sequence):
    """One of a request's `n` sequences. It detokenizes its tokens as they arrive, and decides when it has finished."""

    def __init__(self, request: Request, index: int) -> None:
        super().__init__(
            request.prompt,
            request.cache_salt,
            request.extra_hash_keys,
            max_length=len(request.prompt) + request.max_tokens,
            prompt_length=len(request.prompt),
            position_shifts=request.position_shifts,
            top_prompt_logprobs=request.params.prompt_logprobs or 0,
        )
        self.request, self.index, self.seed = request, index, _seed(request.seed, index)
        self.proposer: NgramProposer | None = None  # with speculative decoding
        self.guide: Guide | None = None  # with structured outputs
        self._detokenizer = request.tokenizer and Detokenizer(
            request.tokenizer.context_decoder, request.prompt, request.params, request.hidden_tokens
        )
        self._pending = CompletionOutput(index)
        if request.params.logprobs is not None:
            self._pending.cumulative_logprob, self._pending.logprobs = 0.0, []
        self.has_new_output, self.generated = False, 0

    @property
    def finished(self) -> bool:
        return self._pending.finish_reason is not None

    @property
    def pending_logprobs(self) -> range:
        """The positions that still owe prompt logprobs. Only a request's first completion computes them."""
        scored = self.request.prompt_logprobs
        if scored is None or self.index:
            return range(0)
        return range(len(scored) - 1, len(self.request.prompt) - 1)

    @property
    def max_cached_tokens(self) -> int:
        return self.pending_logprobs.start if self.pending_logprobs else super().max_cached_tokens

    def append(self, token: int, logprobs: dict[int, Logprob] | None) -> None:
        """Adds a sampled token, and finishes the completion if a stop condition is met."""
        request, params, pending = self.request, self.request.params, self._pending
        try:
            is_complete = self.guide and self.guide.accept(token)
        except RequestError as error:
            self.fail(error)
            return
        if not self.generated:  # until now it shared the prompt with the request's other completions
            self.tokens = self.tokens.copy()
        self.tokens.append(token)
        self.generated += 1
        pending.token_ids.append(token)
        self.has_new_output = True
        if logprobs and pending.logprobs is not None:
            pending.logprobs.append(logprobs)
            pending.cumulative_logprob = (pending.cumulative_logprob or 0.0) + logprobs[token].logprob

        is_end = token in request.end_tokens and not params.ignore_eos
        is_stop = is_end or token in params.stop_token_ids
        if self._detokenizer and (params.include_stop_str_in_output or not is_stop):
            pending.text += self._detokenizer.push(token, self.generated > params.min_tokens)
        if is_stop:
            self.finish("stop", None if is_end else token)
        elif is_complete:
            self.finish("stop")
        elif self.generated == request.max_tokens or (self._detokenizer and self._detokenizer.stopped_by):
            self.finish("length")

    def set_routed_experts(self, routes: Int16[np.ndarray, "tokens layers top_k"]) -> None:
        self._pending.routed_experts = routes

    def release(self) -> None:
        """Frees what only generating needs, since a finished completion is kept until its whole call has ended."""
        self.tokens, self.block_hashes, self.proposer = [], [], None

    def fail(self, error: TpuServeError) -> None:
        self.request.error = error
        self.finish("error", str(error))

    def finish(self, reason: Literal["stop", "length", "error"], stop_reason: int | str | None = None) -> None:
        """Flushes the text and ends the completion. A stop string found in that text overrides the given reason."""
        pending = self._pending
        if self._detokenizer:
            pending.text += self._detokenizer.finish(self.generated > self.request.params.min_tokens)
            if self._detokenizer.stopped_by:
                reason, stop_reason = "stop", self._detokenizer.stopped_by
        pending.finish_reason, pending.stop_reason, self.has_new_output = reason, stop_reason, True

    def take_output(self) -> CompletionOutput:
        pending = self._pending
        logprobs: list[dict[int, Logprob]] | None = None if pending.logprobs is None else []
        ending = (pending.finish_reason, pending.stop_reason)
        self._pending = CompletionOutput(pending.index, "", [], pending.cumulative_logprob, logprobs, *ending)
        self.has_new_output = False
        return pending


def _seed(seed: int, index: int) -> int:
    """Returns a completion's seed. All but the first are hashed, so nearby request seeds share no completion."""
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (seed % 2**64, index), digest_size=8).digest()) if index else seed

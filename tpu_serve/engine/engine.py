"""The loop's body: schedule, run, commit. One thread at a time may use an engine."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np

from tpu_serve.config import EngineConfig
from tpu_serve.engine.intake import Intake
from tpu_serve.engine.request import Completion, Request
from tpu_serve.engine.scheduler import Chunk, Scheduler
from tpu_serve.engine.startup import Startup
from tpu_serve.errors import RequestError, TpuServeError
from tpu_serve.outputs import Logprob
from tpu_serve.runner.batch import Work
from tpu_serve.runner.hosts import Hosts
from tpu_serve.runner.logprobs import Scores
from tpu_serve.runner.runner import Runner
from tpu_serve.runner.sampling import NO_TOKEN, draw_row, needs_adjustments
from tpu_serve.runner.step import StepOutput

logger = logging.getLogger(__name__)


class _Flight(NamedTuple):
    """A step that the devices have been given."""

    chunks: list[Chunk[Completion]]
    works: list[Work]
    output: StepOutput


class Engine:
    def __init__(self, model: str, config: EngineConfig) -> None:
        self.config, self.hosts = config, Hosts(config)
        with self.hosts.failing_together():
            startup = Startup(model, config, self.hosts)
            self.folder, self.plan = startup.folder, startup.plan
            self.intake = Intake(self.folder, config, self.plan)
            self.runner = Runner(startup.load(), self.hosts)
        self.scheduler = self._new_scheduler()
        self._flights: deque[_Flight] = deque()
        self._unfinished: dict[Completion, None] = {}  # in order of arrival
        self._interrupted = False

    @property
    def idle(self) -> bool:
        return not self._unfinished

    def warm_up(self) -> None:
        """Does now what the first requests would otherwise wait for. It must come before any of them."""
        self.runner.warm_up()
        if self.intake.grammars:
            with suppress(RequestError):  # the requests that need it will hear why
                _ = self.intake.grammars.vocabulary

    def add(self, request: Request) -> None:
        for completion in request.completions:
            self._unfinished[completion] = None
            self.scheduler.add(completion)

    def abort(self, request: Request) -> None:
        for completion in request.completions:
            if completion in self._unfinished:
                del self._unfinished[completion]
                if not self._interrupted:  # else the scheduler is about to be discarded
                    self.scheduler.remove(completion)

    def step(self) -> list[Request]:
        """Advances the unfinished requests, and returns those that have something new."""
        if self._interrupted:
            self._start_over()
        self._interrupted = True  # until the end of this step, whatever is raised and wherever
        while len(self._flights) < len(self.plan.stages) and (chunks := self.scheduler.schedule()):
            works = [self._work(chunk) for chunk in chunks]
            self._flights.append(_Flight(chunks, works, self.runner.run(works, _masks(chunks, works))))
        advanced = self._commit(*self._flights.popleft()) if self._flights else []
        self._interrupted = False
        return advanced

    def _work(self, chunk: Chunk[Completion]) -> Work:
        completion, start, end, admitted = chunk
        request, params, slot = completion.request, completion.request.params, completion.slot or 0
        if request.started_at is None:
            request.started_at = time.monotonic()
        if admitted and needs_adjustments(params):
            stops = request.end_tokens | set(params.stop_token_ids)
            self.runner.set_adjustments(slot, params, request.prompt, completion.tokens[len(request.prompt) :], stops)
        draw = draw_row(params, slot, completion.seed, completion.generated) if end == len(completion.tokens) else None
        first, last = max(completion.unscored.start, start), min(completion.unscored.stop, end)
        targets = request.prompt[first + 1 : last + 1]
        tokens = completion.tokens[start:end]
        work = Work(tokens, start, completion.pages, draw, targets, first - start, params.prompt_logprobs or 0)
        return self._with_images(work, completion) if request.images else work

    def _with_images(self, work: Work, completion: Completion) -> Work:
        """An image is encoded when a step first reaches it, so one that the prefix cache covers never is."""
        request, start, end = completion.request, work.start, work.start + len(work.tokens)
        features = []
        for image in request.images:
            first, last = max(start, image.span.start), min(end, image.span.stop)
            if first < last and self.plan.imaging:
                if image.features is None:
                    image.features = self.runner.encode_image(self.plan.imaging, image.pixels)
                features.append((first - start, image.features[:, first - image.span.start : last - image.span.start]))
            if end >= image.span.stop and completion is request.completions[-1]:
                image.features = None
        shifts: Any = request.position_shifts
        return work._replace(position_shifts=shifts.take(range(start, end), axis=0, mode="clip"), features=features)

    def _commit(self, chunks: list[Chunk[Completion]], works: list[Work], output: StepOutput) -> list[Request]:
        self.scheduler.complete(chunks)
        target_scores = _rows(output.target_scores)
        for (completion, *_), work in zip(chunks, works, strict=True):
            if work.targets and completion.request.prompt_logprobs is not None:
                for target, scores in zip(work.targets, target_scores, strict=False):
                    completion.request.prompt_logprobs.append(self._logprobs(target, scores, work.top_count))

        drawn = [chunk.sequence for chunk, work in zip(chunks, works, strict=True) if work.draw]
        wanted = any(completion.request.params.logprobs is not None for completion in drawn)
        token_scores = _rows(output.token_scores) if wanted else itertools.repeat(None)
        advanced: dict[Request, None] = {}
        for completion, token, row in zip(drawn, np.asarray(output.tokens).tolist(), token_scores, strict=False):
            if completion not in self._unfinished:  # aborted in flight
                continue
            advanced[completion.request] = None
            top_count = completion.request.params.logprobs
            if token == NO_TOKEN:
                completion.fail(_why_no_token(completion))
            else:
                completion.append(
                    token, None if top_count is None or not row else self._logprobs(token, row, top_count)
                )
            if completion.finished:
                del self._unfinished[completion]
                self.scheduler.remove(completion)
        return list(advanced)

    def _logprobs(self, token: int, row: Scores, top_count: int) -> dict[int, Logprob]:
        top_count = min(top_count, self.plan.family.vocab_size)
        top = zip(row.top_tokens[:top_count].tolist(), row.top_logprobs.tolist(), itertools.count(1))
        tokenizer = self.intake.tokenizer
        return {
            token: Logprob(logprob, rank, tokenizer.decode([token]) if tokenizer else None)
            for token, logprob, rank in [(token, float(row.logprob), int(row.rank)), *top]
        }

    def _start_over(self) -> None:
        """After a step that did not end, neither the pages nor the cache can be trusted. Only tokens are kept."""
        self.runner.reset()
        self._flights.clear()
        self.scheduler = self._new_scheduler()
        self._unfinished = {completion: None for completion in self._unfinished if not completion.finished}
        for completion in self._unfinished:
            self.scheduler.add(completion)

    def _new_scheduler(self) -> Scheduler[Completion]:
        paging, limits = self.plan.paging, self.plan.limits
        caching, stages = self.config.enable_prefix_caching, len(self.plan.stages)
        return Scheduler(paging.pages, paging.page_size, limits.sequences, limits.tokens, caching, stages)


def _masks(chunks: list[Chunk[Completion]], works: list[Work]) -> dict[int, bytes]:
    drawing = (chunk.sequence for chunk, work in zip(chunks, works, strict=True) if work.draw)
    return {completion.slot or 0: completion.guide.mask() for completion in drawing if completion.guide}


def _why_no_token(completion: Completion) -> TpuServeError:
    if completion.guide and completion.generated < completion.request.params.min_tokens:
        return RequestError("min_tokens forbids the only tokens that the structured output allows")
    logger.error("Request %s failed: no token has a finite logit.", completion.request.id)
    return TpuServeError("no token has a finite logit; the weights may be damaged")


def _rows(scores: Scores) -> Iterator[Scores]:
    """Fetches the scores from the device when the first row is asked for."""
    yield from map(Scores._make, zip(*jax.device_get(scores), strict=True))

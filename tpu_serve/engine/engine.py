"""The loop's body: schedule, run, commit. One thread at a time may use an engine."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np

from tpu_serve.config import EngineConfig
from tpu_serve.engine.drafts import DraftCounts, Lookup
from tpu_serve.engine.intake import Intake
from tpu_serve.engine.request import Completion, Generation
from tpu_serve.engine.routes import RouteLog
from tpu_serve.engine.startup import Startup
from tpu_serve.errors import RequestError, TpuServeError
from tpu_serve.outputs import Logprob
from tpu_serve.runner.batch import Work
from tpu_serve.runner.hosts.group import Hosts
from tpu_serve.runner.logprobs import Scores
from tpu_serve.runner.pipeline import StepOutput
from tpu_serve.runner.runner import Runner
from tpu_serve.runner.sampling import NO_TOKEN, draw_row, last_drawn_by, needs_adjustments
from tpu_serve.scheduling.scheduler import Chunk, Scheduler

logger = logging.getLogger(__name__)


class _Flight(NamedTuple):
    """A step that the devices have been given."""

    chunks: list[Chunk[Completion]]
    works: list[Work]
    is_awaited: bool  # nothing runs ahead of it, as the next masks or drafts depend on its tokens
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
        self.draft_counts = DraftCounts([0] * self.plan.limits.draft_tokens)
        self._routes = RouteLog(self.plan) if config.enable_return_routed_experts else None
        self._flights: deque[_Flight] = deque()
        self._unfinished: dict[Completion, Generation] = {}  # in order of arrival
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

    def add(self, *generations: Generation) -> None:
        """Generations that are added together are one call, which gets one share of the slots."""
        call = object()
        for generation in generations:
            for completion in generation.completions:
                completion.call, self._unfinished[completion] = call, generation
                self.scheduler.add(completion)

    def abort(self, generation: Generation) -> None:
        for completion in generation.completions:
            if completion in self._unfinished:
                del self._unfinished[completion]
                if not self._interrupted:  # else the scheduler is about to be discarded
                    self.scheduler.remove(completion)

    def step(self) -> list[Generation]:
        """Advances the unfinished generations, and returns those that have something new."""
        if self._interrupted:
            self._start_over()
        self._interrupted = True  # until the end of this step, whatever is raised and wherever
        self._pace_grammars()
        while self._has_room() and (chunks := self.scheduler.schedule(self.plan.runs_ahead)):
            self._flights.append(self._launch(chunks))
        advanced = self._commit(self._flights.popleft()) if self._flights else []
        self._interrupted = False
        return advanced

    def _pace_grammars(self) -> None:
        """Computes masks, oldest first, and pauses the sequences whose call has used up its time in this step."""
        guided = [(own, own.guide) for own in self.scheduler.running if own.guide and not own.in_flight]
        for _, guide in guided:
            guide.budget.seconds_in_step = 0.0
        for completion, guide in guided:
            completion.is_paused = not guide.prepare()

    def _has_room(self) -> bool:
        runs_ahead = self.plan.runs_ahead and not any(flight.is_awaited for flight in self._flights)
        return len(self._flights) < len(self.plan.stages) + runs_ahead

    def _launch(self, chunks: list[Chunk[Completion]]) -> _Flight:
        for chunk in chunks:
            if chunk.admitted:
                self._start(chunk.sequence)
        drafts = list(map(_draft, chunks)) if self.config.speculative_config else []
        fitted = self.scheduler.fit_drafts(chunks, drafts) if any(drafts) else itertools.repeat([])
        works = list(map(self._work, chunks, fitted))
        masks = _masks(chunks, works)
        return _Flight(chunks, works, bool(masks) or any(drafts), self.runner.run(works, masks))

    def _work(self, chunk: Chunk[Completion], draft: list[int]) -> Work:
        completion, start, end, _ = chunk
        request, known = completion.request, completion.tokens
        tokens = known[start:end] + draft or [last_drawn_by(completion.slot or 0)]
        draw = completion.draw if end >= len(known) else None
        work = Work(tokens, start, completion.pages, draw, end - len(request.prompt), draft)
        if request.prompt_logprobs is not None:
            first, last = max(completion.unscored.start, start), min(completion.unscored.stop, end)
            targets, top_count = request.prompt[first + 1 : last + 1], request.params.prompt_logprobs or 0
            work = work._replace(targets=targets, first_scored=first - start, top_count=top_count)
        return self._with_images(work, completion) if request.images else work

    def _start(self, completion: Completion) -> None:
        """It has been given a slot, for the first time or after a preemption."""
        request, params, slot = completion.request, completion.request.params, completion.slot or 0
        if request.started_at is None:
            request.started_at = time.monotonic()
        completion.draw = draw_row(params, slot, completion.seed)
        if self.config.speculative_config and not completion.guide:  # a slot has one mask, for one position
            completion.lookup = Lookup(self.config.speculative_config)
        if needs_adjustments(params):
            stops = request.end_tokens | set(params.stop_token_ids)
            self.runner.set_adjustments(slot, params, request.prompt, completion.tokens[len(request.prompt) :], stops)

    def _with_images(self, work: Work, completion: Completion) -> Work:
        """An image is encoded when a step first reaches it, so one that the prefix cache covers never is."""
        request, start, end = completion.request, work.start, work.start + len(work.tokens)
        features = []
        for image in request.images:
            first, last = max(start, image.span.start), min(end, image.span.stop)
            if first < last and self.plan.image_config:
                if image.features is None:
                    image.features = self.runner.encode_image(self.plan.image_config, image.pixels)
                features.append((first - start, image.features[:, first - image.span.start : last - image.span.start]))
            if end >= image.span.stop and completion.index == request.params.n - 1:
                image.features = None
        shifts: Any = request.position_shifts
        return work._replace(position_shifts=shifts.take(range(start, end), axis=0, mode="clip"), features=features)

    def _commit(self, flight: _Flight) -> list[Generation]:
        chunks, works, _, output = flight
        self.scheduler.complete(chunks)
        if self._routes:
            self._routes.record(works, np.asarray(output.routes))
        target_scores = _rows(output.target_scores)
        for chunk, work in zip(chunks, works, strict=True):
            if work.targets and (scored := chunk.sequence.request.prompt_logprobs) is not None:
                for target, own in zip(work.targets, target_scores, strict=False):
                    scored.append(self._logprobs(target, own, work.top_count))

        tokens, scores = np.asarray(output.tokens).tolist(), cache(lambda: jax.device_get(output.token_scores))
        advanced: dict[Generation, None] = {}
        end = 0
        for chunk, work in zip(chunks, works, strict=True):
            if not work.draw:
                continue
            completion, row, end = chunk.sequence, end, end + 1 + len(work.draft)
            if not (generation := self._unfinished.get(completion)):  # aborted in flight
                continue
            advanced[generation] = None
            self._append(completion, tokens[row], scores, row)
            if work.draft:  # a later row holds if each before it drew the token that was drafted
                for held in range(row + 1, row + 1 + self.draft_counts.judge(work.draft, tokens[row:end])):
                    if not completion.finished:
                        self._append(completion, tokens[held], scores, held)
                self.scheduler.accept_draft(completion)
            if completion.finished:
                if self._routes:
                    completion.set_routes(self._routes.read(work, len(completion.tokens) - 1))
                del self._unfinished[completion]
                self.scheduler.remove(completion)
                completion.release()
        return list(advanced)

    def _append(self, completion: Completion, token: int, scores: Callable[[], Scores], row: int) -> None:
        if token == NO_TOKEN:
            completion.fail(_why_no_token(completion))
        elif (top_count := completion.request.params.logprobs) is None:
            completion.append(token, None)
        else:
            completion.append(token, self._logprobs(token, Scores(*(column[row] for column in scores())), top_count))

    def _logprobs(self, token: int, row: Scores, top_count: int) -> dict[int, Logprob]:
        top_count = min(top_count, self.plan.family.vocab_size)
        top = zip(row.top_tokens[:top_count].tolist(), row.top_logprobs.tolist(), itertools.count(1))
        tokenizer = self.intake.tokenizer
        return {
            token: Logprob(logprob, rank, tokenizer.in_context.text_of(token) if tokenizer else None)
            for token, logprob, rank in [(token, float(row.logprob), int(row.rank)), *top]
        }

    def _start_over(self) -> None:
        """After a step that did not end, neither the pages nor the cache can be trusted. Only tokens are kept."""
        self.runner.reset()
        self._flights.clear()
        self.scheduler = self._new_scheduler()
        self._unfinished = {own: generation for own, generation in self._unfinished.items() if not own.finished}
        for completion in self._unfinished:
            self.scheduler.add(completion)

    def _new_scheduler(self) -> Scheduler[Completion]:
        cache_size, limits = self.plan.cache_size, self.plan.limits
        caching, stages = self.config.enable_prefix_caching, len(self.plan.stages)
        return Scheduler(cache_size.num_blocks, cache_size.block_size, limits.sequences, limits.tokens, caching, stages)


def _draft(chunk: Chunk[Completion]) -> list[int]:
    """A chunk that runs ahead cannot use its draft, which is a token late. But the next step then waits, and can."""
    lookup, tokens = chunk.sequence.lookup, chunk.sequence.tokens
    return lookup.draft(tokens) if lookup and chunk.end >= len(tokens) else []


def _masks(chunks: list[Chunk[Completion]], works: list[Work]) -> dict[int, bytes]:
    drawing = (chunk.sequence for chunk, work in zip(chunks, works, strict=True) if work.draw)
    return {completion.slot or 0: completion.guide.mask() for completion in drawing if completion.guide}


def _why_no_token(completion: Completion) -> TpuServeError:
    if completion.guide and completion.generated < completion.request.params.min_tokens:
        return RequestError("min_tokens forbids the only tokens that the structured output allows")
    logger.error("Request %s failed: no token has a finite logit.", completion.request.id)
    return TpuServeError("no token has a finite logit; the weights may be damaged")


def _rows(scores: Scores | None) -> Iterator[Scores]:
    """Fetches the scores from the device when the first row is asked for."""
    yield from map(Scores._make, zip(*jax.device_get(scores), strict=True))

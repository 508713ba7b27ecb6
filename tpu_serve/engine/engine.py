"""`Engine`, whose `step` is the body of the serving loop: schedule, run, commit. It is not thread-safe."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import jax
import numpy as np

from tpu_serve.config import EngineConfig
from tpu_serve.engine.intake import Intake
from tpu_serve.engine.request import Completion, Generation
from tpu_serve.engine.routed_experts import RoutedExpertsLog
from tpu_serve.engine.speculation import NgramProposer, SpeculationStats
from tpu_serve.engine.startup import Startup
from tpu_serve.errors import RequestError, TpuServeError
from tpu_serve.outputs import Logprob
from tpu_serve.runner.batch import ImageSpans, prompt_logprob_positions
from tpu_serve.runner.hosts.group import Hosts
from tpu_serve.runner.logprobs import Logprobs
from tpu_serve.runner.runner import Runner
from tpu_serve.runner.sampling import NO_TOKEN, needs_penalties, sampling_row
from tpu_serve.runner.worker import StepOutput
from tpu_serve.scheduling.scheduler import Scheduler
from tpu_serve.scheduling.sequence import Chunk

logger = logging.getLogger(__name__)


class _StepInFlight(NamedTuple):
    """A step that has been queued on the devices, but not yet committed."""

    chunks: list[Chunk[Completion]]
    output: StepOutput
    blocks_next_step: bool  # the next step's grammar masks or drafts depend on this one's tokens


class Engine:
    def __init__(self, model: str, config: EngineConfig) -> None:
        self.config, self.hosts = config, Hosts(config)
        with self.hosts.failing_together():
            startup = Startup(model, config, self.hosts)
            self.folder, self.plan = startup.folder, startup.plan
            self.intake = Intake(self.folder, config, self.plan)
            self.runner = Runner(startup.load(), self.hosts)
        self.speculation_stats = SpeculationStats([0] * self.plan.limits.draft_tokens)
        self._unfinished: dict[Completion, Generation] = {}  # in order of arrival
        self._in_flight: deque[_StepInFlight] = deque()
        self._interrupted = False
        self._start_scheduler()

    @property
    def idle(self) -> bool:
        return not self._unfinished

    def warm_up(self) -> None:
        """Compiles and builds what the first requests would otherwise wait for. It must come before any of them."""
        self.runner.warm_up()
        if self.intake.grammars:
            with suppress(RequestError):  # a request that needs a grammar will get this error itself
                _ = self.intake.grammars.vocabulary

    def add(self, *generations: Generation) -> None:
        """Queues generations. Those added together count as one call, which gets one fair share of the slots."""
        call = object()
        for generation in generations:
            for completion in generation.completions:
                completion.call, self._unfinished[completion] = call, generation
                self.scheduler.add(completion)

    def abort(self, generation: Generation) -> None:
        for completion in generation.completions:
            if completion in self._unfinished:
                del self._unfinished[completion]
                if not self._interrupted:  # otherwise the scheduler is about to be discarded
                    self.scheduler.remove(completion)

    def step(self) -> list[Generation]:
        """Queues as many steps as may be in flight, and commits the oldest. Returns the generations with new output."""
        if self._interrupted:
            self._recover()
        self._interrupted = True  # it stays set if anything below raises, KeyboardInterrupt included
        self._compute_grammar_masks()
        while self._may_launch() and (chunks := self.scheduler.schedule(self.plan.async_scheduling)):
            self._in_flight.append(self._launch(chunks))
        advanced = self._commit(self._in_flight.popleft()) if self._in_flight else []
        self._interrupted = False
        return advanced

    def _compute_grammar_masks(self) -> None:
        """Computes masks, oldest sequence first, and pauses those whose call has used up its time in this step."""
        guided = [(running, running.guide) for running in self.scheduler.running if running.guide]
        guided = [(completion, guide) for completion, guide in guided if not completion.in_flight]
        for _, guide in guided:
            guide.budget.seconds_in_step = 0.0
        for completion, guide in guided:
            completion.is_paused = not guide.prepare()

    def _may_launch(self) -> bool:
        """Each pipeline stage may have a step in flight, and asynchronous scheduling allows one more."""
        one_more = self.plan.async_scheduling and not any(step.blocks_next_step for step in self._in_flight)
        return len(self._in_flight) < len(self.plan.stages) + one_more

    def _launch(self, chunks: list[Chunk[Completion]]) -> _StepInFlight:
        for chunk in chunks:
            if chunk.admitted:
                self._on_admission(chunk.sequence)
        drafts = list(map(_propose_draft, chunks)) if self.config.speculative_config else []
        if any(drafts):
            chunks = self.scheduler.attach_drafts(chunks, drafts)
        if self._routed_experts:
            self._routed_experts.launch(chunks)
        masks = {
            completion.slot or 0: completion.guide.mask()
            for completion, _, _, do_sample, _, _ in chunks
            if completion.guide and do_sample
        }
        images = self._image_embeddings(chunks) if self.plan.image_config else []
        output = self.runner.run(chunks, self.scheduler.take_table_updates(), masks, images)
        return _StepInFlight(chunks, output, bool(masks) or any(drafts))

    def _on_admission(self, completion: Completion) -> None:
        """Sets up a sequence that has just been given a slot, for the first time or after a preemption."""
        request, params, slot = completion.request, completion.request.params, completion.slot or 0
        if request.started_at is None:
            request.started_at = time.monotonic()
        completion.sampling_row = sampling_row(params, slot, completion.seed)
        if self.config.speculative_config and not completion.guide:  # a slot has one grammar mask, for one position
            completion.proposer = NgramProposer(self.config.speculative_config)
        if needs_penalties(params):
            stops = request.end_tokens | set(params.stop_token_ids)
            self.runner.set_penalties(slot, params, request.prompt, completion.tokens[len(request.prompt) :], stops)

    def _image_embeddings(self, chunks: list[Chunk[Completion]]) -> ImageSpans:
        """Returns the embeddings of the step's image tokens.

        An image is encoded when a step first reaches it, so one that the prefix cache covers is never encoded.
        """
        spans, offset = [], 0
        for completion, start, end, _, _, draft in chunks:
            for image in completion.request.images:
                first, last = max(start, image.span.start), min(end, image.span.stop)
                if first < last and self.plan.image_config:
                    if image.embeddings is None:
                        image.embeddings = self.runner.encode_image(self.plan.image_config, image.pixels)
                    embeddings = image.embeddings[:, first - image.span.start : last - image.span.start]
                    spans.append((offset + first - start, embeddings))
                if end >= image.span.stop and completion.index == completion.request.params.n - 1:
                    image.embeddings = None
            offset += end - start + len(draft)
        return spans

    def _commit(self, step: _StepInFlight) -> list[Generation]:
        """Waits for a step's tokens, appends them to their completions, and frees the completions that are finished."""
        chunks, output, _ = step
        self.scheduler.complete(chunks)
        if self._routed_experts:
            self._routed_experts.commit(chunks, np.asarray(output.routes))
        if output.prompt_logprobs is not None:
            self._record_prompt_logprobs(chunks, output.prompt_logprobs)

        tokens, logprobs = np.asarray(output.tokens).tolist(), cache(lambda: jax.device_get(output.logprobs))
        advanced: dict[Generation, None] = {}
        end = 0
        for completion, _, _, do_sample, _, draft in chunks:
            if not do_sample:
                continue
            row, end = end, end + 1 + len(draft)
            if not (generation := self._unfinished.get(completion)):  # it was aborted while the step was in flight
                continue
            advanced[generation] = None
            self._append(completion, tokens[row], logprobs, row)
            if draft:  # each accepted draft token makes the next row's sample valid too
                for valid in range(row + 1, row + 1 + self.speculation_stats.count_accepted(draft, tokens[row:end])):
                    if not completion.finished:
                        self._append(completion, tokens[valid], logprobs, valid)
                self.scheduler.accept_draft(completion)
            if completion.finished:
                if self._routed_experts:
                    completion.set_routed_experts(self._routed_experts.read(completion))
                del self._unfinished[completion]
                self.scheduler.remove(completion)
                completion.release()
        return list(advanced)

    def _record_prompt_logprobs(self, chunks: list[Chunk[Completion]], logprobs: Logprobs) -> None:
        rows: Iterator[Logprobs] = map(Logprobs._make, zip(*jax.device_get(logprobs), strict=True))
        for index, positions in prompt_logprob_positions(chunks):
            completion = chunks[index].sequence
            if (recorded := completion.request.prompt_logprobs) is not None:
                targets = completion.request.prompt[positions.start + 1 : positions.stop + 1]
                for target, row in zip(targets, rows, strict=False):
                    recorded.append(self._as_dict(target, row, completion.top_prompt_logprobs))

    def _append(self, completion: Completion, token: int, logprobs: Callable[[], Logprobs], row: int) -> None:
        if token == NO_TOKEN:
            completion.fail(_why_no_token(completion))
        elif (top_count := completion.request.params.logprobs) is None:
            completion.append(token, None)
        else:
            completion.append(token, self._as_dict(token, Logprobs(*(column[row] for column in logprobs())), top_count))

    def _as_dict(self, token: int, row: Logprobs, top_count: int) -> dict[int, Logprob]:
        """Returns one position's logprobs as users get them: for the token, and for the most likely tokens."""
        top_count = min(top_count, self.plan.family.vocab_size)
        top = zip(row.top_tokens[:top_count].tolist(), row.top_logprobs.tolist(), itertools.count(1))
        tokenizer = self.intake.tokenizer
        return {
            token: Logprob(logprob, rank, tokenizer.context_decoder.text_of(token) if tokenizer else None)
            for token, logprob, rank in [(token, float(row.logprob), int(row.rank)), *top]
        }

    def _recover(self) -> None:
        """Starts over after an interrupted step. The caches cannot be trusted, so every sequence is recomputed."""
        self.runner.reset()
        self._in_flight.clear()
        self._start_scheduler()
        self._unfinished = {
            completion: generation for completion, generation in self._unfinished.items() if not completion.finished
        }
        for completion in self._unfinished:
            self.scheduler.add(completion)

    def _start_scheduler(self) -> None:
        """Makes a scheduler with empty caches, and a manager for each kind of cache that the model declares."""
        plan, size = self.plan, self.plan.cache_size
        managers = [spec.manager(size) for spec in plan.cache_specs]
        self.scheduler: Scheduler[Completion] = Scheduler(
            managers,
            size.block_size,
            plan.limits.sequences,
            plan.limits.tokens,
            self.config.enable_prefix_caching,
            len(plan.stages),
        )
        self._routed_experts = RoutedExpertsLog(plan, managers[0]) if self.config.enable_return_routed_experts else None


def _propose_draft(chunk: Chunk[Completion]) -> list[int]:
    """Returns the draft for a chunk that samples.

    With async scheduling, a decode whose input token is still on the devices cannot use this draft, which is one token
    out of date. Returning it still makes the next step wait for this one, so that step can propose an up-to-date draft.
    """
    proposer = chunk.sequence.proposer
    return proposer.propose(chunk.sequence.tokens) if proposer and chunk.do_sample else []


def _why_no_token(completion: Completion) -> TpuServeError:
    if completion.guide and completion.generated < completion.request.params.min_tokens:
        return RequestError("min_tokens forbids the only tokens that the structured output allows")
    logger.error("Request %s failed: no token has a finite logit.", completion.request.id)
    return TpuServeError("no token has a finite logit; the weights may be damaged")

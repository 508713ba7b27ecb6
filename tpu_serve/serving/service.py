"""What both protocols call: admits calls, hands them to the engine, and brings back what it generates."""

import asyncio
import enum
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from http import HTTPStatus
from itertools import takewhile
from typing import TYPE_CHECKING

from tpu_serve.outputs import CompletionOutput, RequestOutput
from tpu_serve.serving import limits
from tpu_serve.serving.admission import Admission
from tpu_serve.serving.answer import Answer
from tpu_serve.serving.auth import Keys
from tpu_serve.serving.call import Call, Source, has_images
from tpu_serve.serving.config import ServerConfig
from tpu_serve.serving.engine_thread import EngineThread
from tpu_serve.serving.errors import CallError, as_call_error
from tpu_serve.serving.job import Job
from tpu_serve.serving.metrics import Metrics
from tpu_serve.serving.preparation import Preparer
from tpu_serve.serving.profiler import Profiler
from tpu_serve.serving.workers import Workers

if TYPE_CHECKING:
    from tpu_serve.engine.engine import Engine

logger = logging.getLogger(__name__)


class Status(enum.StrEnum):
    LOADING = "the model is loading"
    READY = "ready"
    DRAINING = "the server is shutting down"
    FAILED = "the engine has failed"


class Service:
    engine: "Engine"  # these three exist once it is ready
    preparer: Preparer
    admission: Admission

    def __init__(self, model: str, config: ServerConfig, make_engine: Callable[[], "Engine"]) -> None:
        self.model, self.config, self.names = model, config, config.served_model_name or [model]
        self.status, self.status_changed = Status.LOADING, asyncio.Event()
        self.failure: BaseException | None = None
        self.started_at = time.time()
        self.jobs: set[Job] = set()
        self.keys = Keys(config.api_key)
        self._in_engine: dict[str, tuple[Job, list[Answer]]] = {}  # by the engine's id, which no client chooses
        self._workers = Workers()
        self.thread = EngineThread(make_engine, self)
        self.metrics = Metrics(self.names[0], self.thread.load)
        self.profiler = Profiler(config.profile_dir)

    def require_ready(self) -> None:
        if self.status is not Status.READY:
            raise CallError(HTTPStatus.SERVICE_UNAVAILABLE, self.status)

    def require_model(self, name: str | None) -> str:
        if name and name not in self.names:
            raise CallError(HTTPStatus.NOT_FOUND, f"this server has {self.names[0]!r}, not the model {name!r}")
        return name or self.names[0]

    @contextmanager
    def open(self, authorization: str) -> Iterator[Job]:
        """A job for a request that has begun to arrive. Leaving the block, however it happens, stops the work."""
        self.require_ready()
        self.admission.require_place()
        job = Job(self._workers, self.keys.identify(authorization))
        self.jobs.add(job)
        try:
            yield job
        finally:
            self._close(job)

    def receive(self, job: Job, size: int) -> None:
        """Counts a part of the job's request."""
        job.check()
        self.admission.add_bytes(job, size)
        job.check()

    async def admit(self, job: Job) -> None:
        """Gives a place in the queue to a job whose whole request has arrived, and waits until it may be parsed."""
        job.check()
        self.admission.set_places(job, 1)
        await job.begin_preparing()

    async def tokenize(self, job: Job, source: Source, add_special_tokens: bool | None) -> list[int]:
        lane = self._lane(job, await job.compute(has_images, source))
        return await job.compute(self.preparer.tokenize, source, add_special_tokens, lane=lane)

    async def start(self, job: Job, call: Call) -> None:
        """Prepares the call, hands it to the engine, and empties it, as it may be far larger than its prompts."""
        params, is_slow = await job.compute(lambda: (self.preparer.params(call), call.has_grammar_or_images()))
        capacity = self.admission.capacity
        sequences = len(call.sources) * params.n
        limits.check("the number of prompts times n", sequences, capacity, "raise --max-num-queued-reqs")
        self.admission.set_places(job, sequences)
        call.cache_salt = f"{job.key}:{call.cache_salt or ''}"  # no key may learn what another has sent
        while_open = takewhile(lambda _: not job.error, self.preparer.answers(call, params))
        job.answers = await job.compute(lambda: list(while_open), lane=self._lane(job, is_slow))
        call.sources, call.images, call.sampling = [], [], {}
        job.end_preparing()
        firsts = job.answers[:: params.n]
        pixels = sum(image.pixels.nbytes for answer in firsts for image in answer.request.images)
        self.admission.set_places(job, min(sequences + pixels // limits.PIXEL_BYTES_A_PLACE, capacity))
        job.queued_at = time.monotonic()
        for answer in firsts:
            job.usage.prompt_tokens += len(answer.request.prompt)
            self._in_engine[answer.request.id] = job, job.answers[answer.index : answer.index + params.n]
        self.thread.add([answer.generation for answer in firsts])

    def abort(self, job: Job) -> None:
        """Stops the work. The reader still gets what there is, and then the reason `abort`."""
        for answer in job.answers:
            if self._in_engine.pop(answer.request.id, None):
                self.thread.abort(answer.generation)
            if not answer.finished:
                choice = answer.read(CompletionOutput(answer.index, finish_reason="stop"), time.monotonic())
                choice.finish_reason = "abort"
                job.put(choice)
                self.metrics.ended["abort"].inc()

    def fail(self, job: Job, error: CallError) -> None:
        self.abort(job)
        job.fail(error)

    def fail_all(self) -> None:
        for job in self.jobs:
            self.fail(job, CallError(HTTPStatus.SERVICE_UNAVAILABLE, self.status))

    def set_status(self, status: Status) -> None:
        self.status = status
        self.status_changed.set()

    def check_timeouts(self) -> None:
        now, busy_since = time.monotonic(), self.thread.busy_since
        if busy_since and now - busy_since > self.config.step_timeout and not self.failure:
            self.on_failure(TimeoutError(f"a step has run for over {self.config.step_timeout:g} s (--step-timeout)"))
        for job in list(self.jobs):
            if job.with_client_since and now - job.with_client_since > self.config.client_timeout:
                message = f"the client neither sent nor read for {self.config.client_timeout:g} s"
                self._evict(job, CallError(HTTPStatus.REQUEST_TIMEOUT, message))

    def on_ready(self, engine: "Engine") -> None:
        self.engine, self.preparer = engine, Preparer(engine.intake, self.config)
        places = engine.plan.limits.sequences + self.config.max_num_queued_reqs
        self.admission = Admission(places, self.config.max_request_bytes, self._evict)
        self.metrics.describe_cache(engine)
        if self.status is Status.LOADING:
            self.set_status(Status.READY)

    def on_step(self, outputs: list[RequestOutput]) -> None:
        now = time.monotonic()
        self.metrics.generation_tokens.inc(sum(len(news.token_ids) for output in outputs for news in output.outputs))
        for output in outputs:
            if found := self._in_engine.get(output.request_id):
                try:
                    self._deliver(output, *found, now)
                except Exception as error:  # noqa: BLE001  (one call's fault must not cost the others their tokens)
                    self.fail(found[0], as_call_error(error))

    def on_failure(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self.set_status(Status.FAILED)
        self.fail_all()

    def _deliver(self, output: RequestOutput, job: Job, answers: list[Answer], now: float) -> None:
        for news in output.outputs:
            answer = answers[news.index]
            if answer.last_token_at is None and not news.index:
                job.usage.cached_tokens += output.num_cached_tokens
                self._count_prompt(output, (answer.request.started_at or now) - job.queued_at)
            if answer.last_token_at is None:
                self.metrics.time_to_first_token.observe(now - job.arrived_at)
            else:
                self.metrics.inter_token_latency.observe(now - answer.last_token_at)
            job.put(answer.read(news, now))
            if news.finish_reason:
                self.metrics.ended[news.finish_reason].inc()
                self.metrics.e2e_request_latency.observe(now - job.arrived_at)
            if news.finish_reason == "error" and answer.request.error:
                raise answer.request.error
        if output.finished:
            del self._in_engine[output.request_id]

    def _count_prompt(self, output: RequestOutput, queue_time: float) -> None:
        self.metrics.request_queue_time.observe(queue_time)
        self.metrics.prompt_tokens.inc(len(output.prompt_token_ids))
        if self.engine.config.enable_prefix_caching:
            self.metrics.prefix_cache_queries.inc(len(output.prompt_token_ids))
            self.metrics.prefix_cache_hits.inc(output.num_cached_tokens)

    def _lane(self, job: Job, has_grammar_or_images: bool) -> Executor:
        lanes = self._workers.grammars_and_images if has_grammar_or_images else self._workers.requests
        return lanes.for_size(job.request_bytes)

    def _evict(self, job: Job, error: CallError) -> None:
        """Ends a job without waiting for its client, which may never send or read again."""
        self.fail(job, error)
        self._close(job)

    def _close(self, job: Job) -> None:
        if job not in self.jobs:
            return
        self.fail(job, CallError(HTTPStatus.REQUEST_TIMEOUT, "the call has ended"))  # so that no work starts for it
        job.end_preparing()
        self.jobs.remove(job)
        self.admission.release(job)
        if self.config.enable_log_requests and job.usage.prompt_tokens:
            logger.info("Served %s in %.3f s.", job.usage, time.monotonic() - job.arrived_at)

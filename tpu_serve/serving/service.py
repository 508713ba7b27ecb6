"""The entry point that both protocols call. It admits each call, has it prepared, and submits it to the engine."""

import asyncio
import enum
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from itertools import takewhile
from typing import TYPE_CHECKING

from tpu_serve.serving import limits
from tpu_serve.serving.admission import Admission
from tpu_serve.serving.call import Call, CallError, Prompt, has_images
from tpu_serve.serving.config import ServerConfig
from tpu_serve.serving.engine_thread import EngineThread
from tpu_serve.serving.job import Job, ThreadPools
from tpu_serve.serving.monitoring.metrics import Metrics
from tpu_serve.serving.monitoring.profiler import Profiler
from tpu_serve.serving.output_processor import OutputProcessor
from tpu_serve.serving.preparation import Preparer
from tpu_serve.serving.security import ApiKeys

if TYPE_CHECKING:
    from tpu_serve.engine.engine import Engine

logger = logging.getLogger(__name__)


class Status(enum.StrEnum):
    """The server's state. The value is the message that a refused client sees."""

    LOADING = "the model is loading"
    READY = "ready"
    DRAINING = "the server is shutting down"
    FAILED = "the engine has failed"


class Service:
    """Owns the engine and the open jobs.

    For each request, a protocol calls `open_job`, `admit` and `submit` in that order, and then reads from the job.
    """

    # These three exist once the engine is ready.
    engine: "Engine"
    preparer: Preparer
    admission: Admission

    def __init__(self, model: str, config: ServerConfig, make_engine: Callable[[], "Engine"]) -> None:
        self.model, self.config, self.model_names = model, config, config.served_model_name or [model]
        self.status, self.status_changed = Status.LOADING, asyncio.Event()
        self.failure: BaseException | None = None
        self.started_at = time.time()
        self.jobs: set[Job] = set()
        self.keys = ApiKeys(config.api_key)
        self._pools = ThreadPools()
        self.engine_thread = EngineThread(make_engine)
        self.metrics = Metrics(self.model_names[0], self.engine_thread.stats)
        self.profiler = Profiler(config.profile_dir)
        self.outputs = OutputProcessor(self.engine_thread, self.metrics)

    # The path of one request

    @contextmanager
    def open_job(self, authorization: str) -> Iterator[Job]:
        """Opens a job for a request that has begun to arrive. Leaving the block, for any reason, stops its work."""
        self.require_ready()
        self.admission.require_room()
        job = Job(self._pools, self.keys.identify(authorization))
        self.jobs.add(job)
        try:
            yield job
        finally:
            self._close(job)

    async def admit(self, job: Job) -> None:
        """Gives a place in the queue to a job whose whole request has arrived, and waits until it may be parsed."""
        job.raise_if_failed()
        self.admission.set_queue_entries(job, 1)
        await job.begin_preparing()

    async def submit(self, job: Job, call: Call) -> None:
        """Prepares a call and sends it to the engine. This empties `call`, which can be far larger than its tokens."""
        params, is_slow = await job.run(lambda: (self.preparer.sampling_params(call), call.has_grammar_or_images()))
        capacity, sequences = self.admission.capacity, len(call.prompts) * params.n
        limits.check("the number of prompts times n", sequences, capacity, "raise --max-num-queued-reqs")
        self.admission.set_queue_entries(job, sequences)

        # Each API key gets its own prefix cache, so that no client can learn what another has sent.
        call.cache_salt = f"{job.key_index}:{call.cache_salt or ''}"
        until_failed = takewhile(lambda _: not job.error, self.preparer.prepare(call, params))
        prepared = await job.run(lambda: list(until_failed), has_grammar_or_images=is_slow)
        call.prompts, call.images, call.sampling = [], [], {}
        job.end_preparing()
        for generation, parsers in prepared:
            self.outputs.register(job, generation, parsers, score_only=call.score_only)

        requests = [generation.request for generation in job.generations]
        pixel_bytes = sum(image.pixels.nbytes for request in requests for image in request.images)
        self.admission.set_queue_entries(
            job, min(sequences + pixel_bytes // limits.PIXEL_BYTES_PER_QUEUE_ENTRY, capacity)
        )
        job.queued_at = time.monotonic()
        job.usage.prompt_tokens = sum(len(request.prompt) for request in requests)
        self.engine_thread.add(job.generations)

    async def tokenize(self, job: Job, prompt: Prompt, add_special_tokens: bool | None) -> list[int]:
        is_slow = await job.run(has_images, prompt)
        return await job.run(self.preparer.tokenize, prompt, add_special_tokens, has_grammar_or_images=is_slow)

    def _close(self, job: Job) -> None:
        if job not in self.jobs:
            return
        # Failing the job ensures that no more work starts for it.
        self.outputs.fail(job, CallError(HTTPStatus.REQUEST_TIMEOUT, "the call has ended"))
        job.end_preparing()
        self.jobs.remove(job)
        self.admission.release(job)
        if self.config.enable_log_requests and job.usage.prompt_tokens:
            logger.info("Served %s in %.3f s.", job.usage, time.monotonic() - job.arrived_at)

    def _evict(self, job: Job, error: CallError) -> None:
        """Ends a job without waiting for its client, which may never send or read again."""
        self.outputs.fail(job, error)
        self._close(job)

    # The state of the server

    def start_engine(self) -> None:
        self.engine_thread.start(self._on_ready, self.outputs.process, self.on_failure)

    def require_ready(self) -> None:
        if self.status is not Status.READY:
            raise CallError(HTTPStatus.SERVICE_UNAVAILABLE, self.status)

    def require_model(self, name: str | None) -> str:
        """Returns the model name to put in the reply, or raises if this server does not serve `name`."""
        if name and name not in self.model_names:
            raise CallError(HTTPStatus.NOT_FOUND, f"this server has {self.model_names[0]!r}, not the model {name!r}")
        return name or self.model_names[0]

    def set_status(self, status: Status) -> None:
        self.status = status
        self.status_changed.set()

    def check_timeouts(self) -> None:
        """Fails the server if a step has hung, and evicts the jobs whose clients have stalled."""
        now, step_started_at = time.monotonic(), self.engine_thread.step_started_at
        if step_started_at and now - step_started_at > self.config.step_timeout and not self.failure:
            self.on_failure(TimeoutError(f"a step has run for over {self.config.step_timeout:g} s (--step-timeout)"))
        for job in list(self.jobs):
            if job.waiting_on_client_since and now - job.waiting_on_client_since > self.config.client_timeout:
                message = f"the client neither sent nor read for {self.config.client_timeout:g} s"
                self._evict(job, CallError(HTTPStatus.REQUEST_TIMEOUT, message))

    def on_failure(self, error: BaseException) -> None:
        """Records that the engine has failed, and fails every open job."""
        self.failure = self.failure or error
        self.set_status(Status.FAILED)
        self.fail_all()

    def fail_all(self) -> None:
        for job in self.jobs:
            self.outputs.fail(job, CallError(HTTPStatus.SERVICE_UNAVAILABLE, self.status))

    def _on_ready(self, engine: "Engine") -> None:
        self.engine, self.preparer = engine, Preparer(engine.intake, self.config)
        entries = engine.plan.limits.sequences + self.config.max_num_queued_reqs
        self.admission = Admission(entries, self.config.max_request_bytes, self._evict)
        self.metrics.describe_cache(engine)
        if self.status is Status.LOADING:
            self.set_status(Status.READY)

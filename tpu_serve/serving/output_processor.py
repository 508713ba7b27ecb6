"""Turns each step's outputs into `Choice`s and delivers them to their jobs. It runs on the event loop."""

import time

from tpu_serve.engine.request import Generation
from tpu_serve.outputs import CompletionOutput, RequestOutput
from tpu_serve.serving.call import CallError, Choice, as_call_error
from tpu_serve.serving.engine_thread import EngineThread
from tpu_serve.serving.job import Job
from tpu_serve.serving.monitoring.metrics import Metrics
from tpu_serve.serving.parsers.chat import ChatParser


class OutputProcessor:
    """Routes the engine's outputs to the jobs that wait for them, and records their metrics."""

    def __init__(self, engine_thread: EngineThread, metrics: Metrics) -> None:
        self._engine_thread, self._metrics = engine_thread, metrics
        self._states: dict[str, _RequestState] = {}  # by the engine's request id, which a client cannot choose

    def register(self, job: Job, generation: Generation, parsers: list[ChatParser], *, score_only: bool) -> None:
        """Adds a job's next prompt. A chat has a parser for each completion, and a plain prompt has none."""
        n = generation.request.params.n
        state = _RequestState(job, generation, len(job.generations) * n, parsers, score_only)
        self._states[generation.request.id] = state
        job.generations.append(generation)
        job.num_unfinished += n

    def process(self, outputs: list[RequestOutput]) -> None:
        """Delivers the outputs of one step."""
        now = time.monotonic()
        self._metrics.generation_tokens.inc(sum(len(delta.token_ids) for output in outputs for delta in output.outputs))
        for output in outputs:
            if state := self._states.get(output.request_id):
                try:
                    self._deliver(output, state, now)
                except Exception as error:  # noqa: BLE001  (one call's error must not cost the others their tokens)
                    self.fail(state.job, as_call_error(error))

    def abort(self, job: Job) -> None:
        """Stops generating for a job. Its client still gets the output so far, with the finish reason `abort`."""
        for generation in job.generations:
            if state := self._states.pop(generation.request.id, None):
                self._engine_thread.abort(generation)
                for index in sorted(state.unfinished):
                    choice = state.make_choice(CompletionOutput(index, finish_reason="stop"), time.monotonic())
                    choice.finish_reason = "abort"
                    job.put(choice)
                    self._metrics.finished["abort"].inc()

    def fail(self, job: Job, error: CallError) -> None:
        """Stops generating for a job. Its client gets the error instead of any output that it has not yet taken."""
        self.abort(job)
        job.fail(error)

    def _deliver(self, output: RequestOutput, state: "_RequestState", now: float) -> None:
        job, request, metrics = state.job, state.request, self._metrics
        for delta in output.outputs:
            if (last_token_at := state.last_token_at[delta.index]) is not None:
                metrics.inter_token_latency.observe(now - last_token_at)
            else:
                metrics.time_to_first_token.observe(now - job.arrived_at)
                if delta.index == 0:  # A prompt is counted once, however many completions it has.
                    job.usage.cached_tokens += output.num_cached_tokens
                    metrics.count_prompt(output, queue_time=(request.started_at or now) - job.queued_at)
            job.put(state.make_choice(delta, now))
            if delta.finish_reason:
                metrics.finished[delta.finish_reason].inc()
                metrics.e2e_request_latency.observe(now - job.arrived_at)
            if delta.finish_reason == "error" and request.error:
                raise request.error
        if output.finished:
            del self._states[output.request_id]


class _RequestState:
    """What is remembered between steps about one prompt and its `n` completions."""

    def __init__(
        self, job: Job, generation: Generation, first_index: int, parsers: list[ChatParser], score_only: bool
    ) -> None:
        self.job, self.request = job, generation.request
        self.unfinished = set(range(self.request.params.n))
        self.last_token_at: list[float | None] = [None] * self.request.params.n
        self._first_index, self._parsers, self._score_only = first_index, parsers, score_only

    def make_choice(self, delta: CompletionOutput, now: float) -> Choice:
        choice = Choice(self._first_index + delta.index, self.request, first=self.last_token_at[delta.index] is None)
        self.last_token_at[delta.index] = now
        if delta.finish_reason:
            self.unfinished.discard(delta.index)
        if self._score_only:  # The engine generates one token even so, which is dropped here.
            choice.finish_reason = "length"
            return choice
        choice.text, choice.token_ids, choice.logprobs = delta.text, delta.token_ids, delta.logprobs or []
        choice.finish_reason, choice.stop_reason = delta.finish_reason, delta.stop_reason
        if self._parsers:
            self._parsers[delta.index].parse(choice)
        return choice

"""The Python interface."""

import os
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Self

from tqdm.auto import tqdm

from tpu_serve.config import engine_config
from tpu_serve.engine.engine import Engine
from tpu_serve.engine.intake import Prompt
from tpu_serve.engine.request import Generation
from tpu_serve.engine.startup import follow
from tpu_serve.engine.text.messages import Conversation
from tpu_serve.errors import RequestError, TpuServeError
from tpu_serve.notes import show_notes
from tpu_serve.outputs import RequestOutput
from tpu_serve.planning.report import PlanReport, describe
from tpu_serve.sampling_params import SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model on this process's devices, from a hub name or a folder. `settings` are those of docs/python.md.

    The engine runs in the calling thread, with no event loop of its own. Calls from several threads, and streams that
    are open at once, share its steps. With several hosts, only host 0 gets an `LLM`: the others follow it until it
    closes, and then exit.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        config = engine_config(settings)
        show_notes()
        if config.process_id:
            follow(os.fspath(model), config)
            raise SystemExit(0)
        self._lock = threading.Lock()
        self._abandoned: list[Generation] = []
        self._open_engine: Engine | None = Engine(os.fspath(model), config)

    @property
    def plan(self) -> PlanReport:
        """The layout, the memory and the kernels, as `tpu-serve plan` reports them. A notebook shows it as tables."""
        return describe(self._engine.plan)

    def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Completes each prompt, and returns the results in the same order. If one is invalid, none is run."""
        generations = self._generations(prompts, sampling_params)
        with closing(self._run(generations)) as steps:
            for _ in _with_progress(steps, generations) if use_tqdm else steps:
                pass
        with self._lock:
            return [generation.take_output() for generation in generations]

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        **template_options: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation or a list of them. `template_options` are those of `render_chat`."""
        several = isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        conversations: Any = messages if several else [messages]
        prompts = [self.render_chat(conversation, **template_options) for conversation in conversations]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def render_chat(
        self,
        messages: Conversation,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """A conversation as a prompt for `generate` or `stream`.

        Pass on the whole result. Only its token ids keep the special tokens in user and tool messages as text.
        """
        intake = self._engine.intake
        tokenizer, data = intake.require_tokenizer("chat"), intake.images.data_of(messages)
        chat = tokenizer.render_chat(
            messages,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            variables=chat_template_kwargs,
        )
        tokens = tokenizer.encode(chat, intake.max_model_len, add_special_tokens=False)
        return {"prompt": chat.text, "prompt_token_ids": tokens} | ({"multi_modal_data": data} if data else {})

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> Generator[RequestOutput, None, None]:
        """Yields what is new after each step: text, tokens and log-probabilities. Closing it cancels the request."""
        generation = Generation(self._engine.intake.request(prompt, sampling_params))

        def deltas() -> Generator[RequestOutput, None, None]:
            with closing(self._run([generation])) as steps:
                for _ in steps:
                    with self._lock:
                        output = generation.take_output()
                    if output.outputs:
                        yield output

        return deltas()

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's own, from generation_config.json. They apply where a call gives no parameters."""
        return self._engine.intake.defaults.model_copy(deep=True)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return self._engine.intake.require_tokenizer("get_tokenizer").pretrained

    def close(self) -> None:
        """Frees the weights and the KV cache at once."""
        with self._lock:
            if self._open_engine:
                self._open_engine.runner.close()
            self._open_engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _engine(self) -> Engine:
        if self._open_engine is None:
            raise TpuServeError("this LLM is closed")
        return self._open_engine

    def _generations(self, prompts: Prompt | Iterable[Prompt], params: Params) -> list[Generation]:
        intake = self._engine.intake
        single = isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable)
        listed: list[Any] = [prompts] if single else list(prompts)
        each = params if isinstance(params, Sequence) else [params] * len(listed)
        if len(each) != len(listed):
            raise RequestError(f"there are {len(listed)} prompts, but {len(each)} sets of sampling parameters")
        generations = []
        for index, (prompt, own_params) in enumerate(zip(listed, each, strict=True)):
            try:
                generations.append(Generation(intake.request(prompt, own_params)))
            except RequestError as error:
                raise RequestError(f"prompt {index}: {error}" if len(listed) > 1 else str(error)) from None
        return generations

    def _run(self, generations: list[Generation]) -> Generator[None, None, None]:
        """Steps until the generations are finished, pausing after each step and once more at the end."""
        try:
            with self._lock:
                self._engine.add(*generations)
            for generation in generations:
                while not generation.finished:
                    with self._lock:
                        while self._abandoned:
                            self._engine.abort(self._abandoned.pop())
                        self._engine.step()
                    yield
            yield
        finally:
            # The garbage collector may close a stream in the middle of a step, so the next step does the aborting.
            self._abandoned += [generation for generation in generations if not generation.finished]


def _with_progress(steps: Iterable[None], generations: list[Generation]) -> Iterator[None]:
    with tqdm(desc="Generating", total=len(generations), unit="prompt", miniters=0) as bar:

        def recount() -> None:
            tokens = sum(completion.generated for generation in generations for completion in generation.completions)
            bar.set_postfix_str(f"{tokens} tokens", refresh=False)
            bar.update(sum(generation.finished for generation in generations) - bar.n)

        counted = time.monotonic()
        for _ in steps:
            if time.monotonic() - counted > 0.2:  # counting takes as long as there are requests
                recount()
                counted = time.monotonic()
            yield
        recount()

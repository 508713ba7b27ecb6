"""`LLM`, the Python API for offline inference."""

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
from tpu_serve.logs import configure_logging
from tpu_serve.outputs import RequestOutput
from tpu_serve.planning.report import PlanReport, describe
from tpu_serve.sampling_params import SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Runs a model on this process's devices. `model` is a hub name or a folder; docs/python.md lists `settings`.

    The engine runs in the calling thread and has no event loop of its own. Calls from several threads, and streams that
    are open at the same time, are batched into the same steps. With several hosts, the constructor returns only on host
    0. The other hosts run its steps until it closes, and then exit.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        config = engine_config(settings)
        configure_logging()
        if config.process_id:
            follow(os.fspath(model), config)
            raise SystemExit(0)
        self._lock = threading.Lock()
        self._abandoned: list[Generation] = []
        self._open_engine: Engine | None = Engine(os.fspath(model), config)

    @property
    def plan(self) -> PlanReport:
        """The layout, memory use and kernels, as `tpu-serve plan` reports them. A notebook shows it as tables."""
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
        """Generates a reply to one conversation, or to each of a list. `template_options` go to `render_chat`."""
        is_batch = isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        conversations: Any = messages if is_batch else [messages]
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
        """Applies the chat template to a conversation, and returns a prompt for `generate` or `stream`.

        Pass on the whole result, not only its text. A special token that a user or tool message spells out stays plain
        text in `prompt_token_ids`, but would become the real token if the text were tokenized again.
        """
        intake = self._engine.intake
        tokenizer, data = intake.require_tokenizer("chat"), intake.images.multi_modal_data(messages)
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
        """Yields the text, tokens and log-probabilities that each step adds. Closing it aborts the request."""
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
        """Returns the defaults from generation_config.json, which apply when a call passes no sampling parameters."""
        return self._engine.intake.defaults.model_copy(deep=True)

    def get_tokenizer(self) -> Any:
        """Returns the model's tokenizer, as transformers loads it."""
        return self._engine.intake.require_tokenizer("get_tokenizer").pretrained

    def close(self) -> None:
        """Frees the weights and the KV cache immediately, without waiting for garbage collection."""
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
        """Validates all the prompts, and returns a `Generation` for each. Nothing is added to the engine yet."""
        intake = self._engine.intake
        is_single = isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable)
        prompt_list: list[Any] = [prompts] if is_single else list(prompts)
        params_list = params if isinstance(params, Sequence) else [params] * len(prompt_list)
        if len(params_list) != len(prompt_list):
            raise RequestError(
                f"there are {len(prompt_list)} prompts, but {len(params_list)} sets of sampling parameters"
            )
        generations = []
        for index, (prompt, prompt_params) in enumerate(zip(prompt_list, params_list, strict=True)):
            try:
                generations.append(Generation(intake.request(prompt, prompt_params)))
            except RequestError as error:
                raise RequestError(f"prompt {index}: {error}" if len(prompt_list) > 1 else str(error)) from None
        return generations

    def _run(self, generations: list[Generation]) -> Generator[None, None, None]:
        """Steps the engine until the generations finish. It yields after each step, and once more at the end."""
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
            # The garbage collector may close a stream in the middle of a step, while the lock is held. So unfinished
            # generations are only recorded here, and the next step aborts them.
            self._abandoned += [generation for generation in generations if not generation.finished]


def _with_progress(steps: Iterable[None], generations: list[Generation]) -> Iterator[None]:
    """Passes the steps through, while showing a progress bar of finished prompts and generated tokens."""
    with tqdm(desc="Generating", total=len(generations), unit="prompt", miniters=0) as bar:

        def update_bar() -> None:
            tokens = sum(completion.generated for generation in generations for completion in generation.completions)
            bar.set_postfix_str(f"{tokens} tokens", refresh=False)
            bar.update(sum(generation.finished for generation in generations) - bar.n)

        last_update = time.monotonic()
        for _ in steps:
            if time.monotonic() - last_update > 0.2:  # not at every step, since an update visits every request
                update_bar()
                last_update = time.monotonic()
            yield
        update_bar()

"""From a call to the engine's requests. Templates, tokenizers and grammars take time, so workers run this."""

from collections.abc import Iterator, Sequence

from pydantic_core import to_json

from tpu_serve.engine.grammar import GrammarBudget
from tpu_serve.engine.intake import Intake
from tpu_serve.engine.request import Generation, Request
from tpu_serve.engine.text.control_tokens import RenderedChat
from tpu_serve.errors import RequestError
from tpu_serve.sampling_params import SamplingParams, StructuredOutputsParams
from tpu_serve.serving import limits
from tpu_serve.serving.answer import Answer
from tpu_serve.serving.call import Call, Chat, Source, note_ignored
from tpu_serve.serving.config import ServerConfig
from tpu_serve.serving.thoughts import ThoughtParser
from tpu_serve.serving.tool_calls import ToolCallParser
from tpu_serve.serving.tool_choice import may_call_tools, with_tool_calls
from tpu_serve.serving.tool_formats import TAGS


class Preparer:
    def __init__(self, intake: Intake, config: ServerConfig) -> None:
        self._intake, self._config = intake, config

    def params(self, call: Call) -> SamplingParams:
        """Checks all that can be checked before anything is allocated."""
        for name, limit in (
            ("stop", limits.STOPS),
            ("stop_token_ids", limits.STOP_TOKENS),
            ("logit_bias", limits.BIASES),
        ):
            if isinstance(given := call.sampling.get(name), list | dict):
                limits.check(f"the number of entries in {name}", len(given), limit)
        params = self._with_defaults(call)
        if not call.sources:
            raise RequestError("there is no prompt")
        limits.check("n", params.n, limits.COMPLETIONS)
        limits.check("the number of prompts times n", len(call.sources) * params.n, limits.SEQUENCES)
        limits.check("the length of a stop string", max(map(len, params.stop), default=0), limits.STOP_CHARACTERS)
        return params

    def answers(self, call: Call, params: SamplingParams) -> Iterator[Answer]:
        """One for each sequence. Each prompt is read only when it is reached, and counted before it is copied."""
        grammar_budget, logprobs, tokens = GrammarBudget(), 0, 0
        for position, source in enumerate(call.sources):
            chat = source if isinstance(source, Chat) else None
            with_tools = chat if chat and may_call_tools(chat, self._config.tool_call_parser) else None
            try:
                request = self._request(source, call, params, with_tools)
            except RequestError as error:
                raise RequestError(f"prompt {position}: {error}" if len(call.sources) > 1 else str(error)) from None
            logprobs, tokens = logprobs + _most_logprobs(request), tokens + len(request.prompt) * params.n
            limits.check("the number of log-probabilities", logprobs, limits.LOGPROBS, "lower max_tokens or n")
            limits.check("the number of prompt tokens times n", tokens, limits.PROMPT_TOKENS, "split the request")
            generation = Generation(request, grammar_budget)
            for index in range(position * params.n, (position + 1) * params.n):
                answer = Answer(index, generation, score_only=call.score_only)
                if chat:
                    self._add_parsers(answer, with_tools)
                yield answer

    def tokenize(self, source: Source, add_special_tokens: bool | None) -> list[int]:
        data = self._intake.images.data_of(source.messages) if isinstance(source, Chat) else {}
        _, tokens = self._encode(source, add_special_tokens, must_fit=False)
        return self._intake.images.expand(tokens, data)[0] if data else tokens

    def detokenize(self, tokens: Sequence[int]) -> str:
        limits.check("the number of tokens", len(tokens), limits.TOKENIZED)
        self._intake.check_tokens("the request", tokens)
        return self._intake.require_tokenizer("text").decode(list(tokens))

    def _with_defaults(self, call: Call) -> SamplingParams:
        """Fills in the model's defaults, and applies the server's cap on max_tokens."""
        defaults = {"max_tokens": call.default_max_tokens} | self._intake.defaults.model_dump(exclude_unset=True)
        default_min_tokens = defaults.pop("min_tokens", 0)
        params = SamplingParams(**defaults | call.sampling | ({"max_tokens": 1} if call.score_only else {}))
        if cap := self._intake.max_tokens_cap:
            limits.check("min_tokens", params.min_tokens, cap, "the server's max_new_tokens caps every request")
            params.max_tokens = min(params.max_tokens or cap, cap)
        if default_min_tokens and "min_tokens" not in call.sampling:
            params.min_tokens = min(default_min_tokens, params.max_tokens or default_min_tokens)
        return params

    def _encode(
        self, source: Source, add_special_tokens: bool | None, *, must_fit: bool
    ) -> tuple[str | None, list[int]]:
        """A prompt that is only counted, or that will be truncated, need not fit the model."""
        if isinstance(source, list):
            if not must_fit:
                limits.check("the number of tokens", len(source), limits.TOKENIZED)
            return None, source
        tokenizer = self._intake.require_tokenizer("text")
        if add_special_tokens is None:
            add_special_tokens = isinstance(source, str)
        prompt = source if isinstance(source, str) else self._render(source)
        if not (text := prompt if isinstance(prompt, str) else prompt.text):
            return text, []
        at_most = self._intake.max_model_len if must_fit else limits.TOKENIZED
        limit = "max_model_len" if must_fit else "the limit for tokenizing or truncating"
        return text, tokenizer.encode(prompt, at_most, add_special_tokens=add_special_tokens, limit=limit)

    def _render(self, chat: Chat) -> RenderedChat:
        tokenizer = self._intake.require_tokenizer("chat")
        _note_unread(chat, tokenizer.template(self._config.chat_template, chat.tools))
        return tokenizer.render_chat(
            chat.messages,
            chat_template=self._config.chat_template,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            tools=[tool.model_dump(exclude_none=True) for tool in chat.tools] or None,
            variables=self._config.default_chat_template_kwargs | chat.chat_template_kwargs,
        )

    def _request(self, source: Source, call: Call, params: SamplingParams, with_tools: Chat | None) -> Request:
        chat = source if isinstance(source, Chat) else None
        if with_tools:
            wanted = with_tool_calls(params.structured_outputs, with_tools, self._intake.require_tokenizer("chat"))
            params = params.model_copy(update={"structured_outputs": wanted})
        if params.structured_outputs:
            length = _grammar_length(params.structured_outputs)
            limits.check("the length of the grammar", length * len(call.sources), limits.GRAMMAR_CHARACTERS)

        data = self._intake.images.data_of(chat.messages) if chat else {"image": call.images}
        if data.get("image") and call.truncate_prompt_tokens is not None:
            raise RequestError("a prompt with images cannot be truncated")
        text, tokens = self._prompt(source, call, params)
        prompt = {"prompt": text, "prompt_token_ids": tokens, "cache_salt": call.cache_salt, "multi_modal_data": data}
        may_think = True if chat else False if call.grammar_from_first_token else None
        return self._intake.request(prompt, params, tags=TAGS if with_tools else (), may_think=may_think)

    def _add_parsers(self, answer: Answer, with_tools: Chat | None) -> None:
        answer.thoughts = ThoughtParser(answer.request.reasoning)
        if with_tools:
            schemas = {tool.function.name: tool.function.parameters or {} for tool in with_tools.tools}
            syntax = self._config.tool_call_parser or "hermes"
            answer.tools = ToolCallParser(syntax, schemas, with_tools.parallel_tool_calls)
            answer.named_tool = with_tools.tool_name is not None

    def _prompt(self, source: Source, call: Call, params: SamplingParams) -> tuple[str | None, list[int]]:
        kept, context = call.truncate_prompt_tokens, self._intake.max_model_len
        text, tokens = self._encode(source, call.add_special_tokens, must_fit=kept is None)
        if kept == -1:
            kept = max(context - (params.max_tokens or 1), 1)
        return (text, tokens) if kept is None or len(tokens) <= kept else (None, tokens[len(tokens) - kept :])


def _note_unread(chat: Chat, template: str) -> None:
    if chat.tools and "tools" not in template:
        note_ignored("tools", "the chat template does not show them to the model")
    if any(name not in template for name in chat.chat_template_kwargs):
        note_ignored("chat_template_kwargs, reasoning_effort or documents", "the chat template has no such variable")


def _grammar_length(wanted: StructuredOutputsParams) -> int:
    """In characters. A schema or a list of choices counts as its compact JSON."""
    given = (value for value in vars(wanted).values() if value)
    return sum(len(value if isinstance(value, str) else to_json(value).decode()) for value in given)


def _most_logprobs(request: Request) -> int:
    params = request.params
    counts = ((params.logprobs, request.max_tokens), (params.prompt_logprobs, len(request.prompt)))
    return params.n * sum((top + 1) * positions for top, positions in counts if top is not None)

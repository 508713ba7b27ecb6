"""Turns a `Call` into the engine's requests. Templates, tokenizers and grammars are slow, so thread pools run this."""

from collections.abc import Iterator, Sequence

from pydantic_core import to_json

from tpu_serve.engine.grammar import GrammarBudget
from tpu_serve.engine.intake import Intake
from tpu_serve.engine.request import Generation, Request
from tpu_serve.engine.text.control_tokens import RenderedChat
from tpu_serve.errors import RequestError
from tpu_serve.sampling_params import SamplingParams, StructuredOutputsParams
from tpu_serve.serving import limits
from tpu_serve.serving.call import Call, Chat, Prompt, warn_ignored
from tpu_serve.serving.config import ServerConfig
from tpu_serve.serving.parsers.chat import ChatParser
from tpu_serve.serving.parsers.tool_choice import constraint_with_tools, may_call_tools
from tpu_serve.serving.parsers.tool_formats import TOOL_FORMATS, TOOL_TAGS, Hermes, ToolFormat


class Preparer:
    """Checks calls against the limits, renders their chats and tokenizes their prompts. Any thread may use it."""

    def __init__(self, intake: Intake, config: ServerConfig) -> None:
        self._intake, self._config = intake, config
        self._tool_format = TOOL_FORMATS[config.tool_call_parser or Hermes.name]  # Forced calls need no parser flag.

    def sampling_params(self, call: Call) -> SamplingParams:
        """Returns the call's sampling parameters, after all the checks that need nothing to be allocated."""
        for name, limit in (
            ("stop", limits.STOPS),
            ("stop_token_ids", limits.STOP_TOKENS),
            ("logit_bias", limits.BIASES),
        ):
            if isinstance(entries := call.sampling.get(name), list | dict):
                limits.check(f"the number of entries in {name}", len(entries), limit)
        params = self._with_defaults(call)
        if not call.prompts:
            raise RequestError("there is no prompt")
        limits.check("n", params.n, limits.COMPLETIONS)
        limits.check("the number of prompts times n", len(call.prompts) * params.n, limits.SEQUENCES)
        limits.check("the length of a stop string", max(map(len, params.stop), default=0), limits.STOP_CHARACTERS)
        return params

    def prepare(self, call: Call, params: SamplingParams) -> Iterator[tuple[Generation, list[ChatParser]]]:
        """Yields each prompt's generation, with a parser for each of its completions if the prompt is a chat.

        A prompt is tokenized only when it is reached, and is counted against the limits before it is copied.
        """
        grammar_budget, logprobs, tokens = GrammarBudget(), 0, 0
        for position, prompt in enumerate(call.prompts):
            chat = prompt if isinstance(prompt, Chat) else None
            tool_format = self._tool_format if chat and may_call_tools(chat, self._config.tool_call_parser) else None
            try:
                request = self._request(prompt, call, params, tool_format)
            except RequestError as error:
                raise RequestError(f"prompt {position}: {error}" if len(call.prompts) > 1 else str(error)) from None
            logprobs, tokens = logprobs + _max_logprobs(request), tokens + len(request.prompt) * params.n
            limits.check("the number of log-probabilities", logprobs, limits.LOGPROBS, "lower max_tokens or n")
            limits.check("the number of prompt tokens times n", tokens, limits.PROMPT_TOKENS, "split the request")
            parsers = [ChatParser(chat, request.reasoning, tool_format) for _ in range(params.n)] if chat else []
            yield Generation(request, grammar_budget), parsers

    def tokenize(self, prompt: Prompt, add_special_tokens: bool | None) -> list[int]:
        data = self._intake.images.multi_modal_data(prompt.messages) if isinstance(prompt, Chat) else {}
        _, tokens = self._encode(prompt, add_special_tokens, must_fit=False)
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

    def _request(self, prompt: Prompt, call: Call, params: SamplingParams, tool_format: ToolFormat | None) -> Request:
        """Builds the engine's request for one prompt. `tool_format` is None if the model may not call tools."""
        chat = prompt if isinstance(prompt, Chat) else None
        if chat and tool_format:
            tokenizer = self._intake.require_tokenizer("chat")
            constraint = constraint_with_tools(params.structured_outputs, chat, tool_format, tokenizer)
            params = params.model_copy(update={"structured_outputs": constraint})
        if params.structured_outputs:
            length = _grammar_length(params.structured_outputs)
            limits.check("the length of the grammar", length * len(call.prompts), limits.GRAMMAR_CHARACTERS)

        data = self._intake.images.multi_modal_data(chat.messages) if chat else {"image": call.images}
        if data.get("image") and call.truncate_prompt_tokens is not None:
            raise RequestError("a prompt with images cannot be truncated")
        text, tokens = self._encode_and_truncate(prompt, call, params)
        inputs = {"prompt": text, "prompt_token_ids": tokens, "cache_salt": call.cache_salt, "multi_modal_data": data}
        may_reason = True if chat else False if call.grammar_from_first_token else None
        return self._intake.request(inputs, params, tags=TOOL_TAGS if tool_format else (), may_reason=may_reason)

    def _encode_and_truncate(self, prompt: Prompt, call: Call, params: SamplingParams) -> tuple[str | None, list[int]]:
        keep = call.truncate_prompt_tokens
        text, tokens = self._encode(prompt, call.add_special_tokens, must_fit=keep is None)
        if keep == -1:
            keep = max(self._intake.max_model_len - (params.max_tokens or 1), 1)
        return (text, tokens) if keep is None or len(tokens) <= keep else (None, tokens[len(tokens) - keep :])

    def _encode(
        self, prompt: Prompt, add_special_tokens: bool | None, *, must_fit: bool
    ) -> tuple[str | None, list[int]]:
        """Returns a prompt's text, if it has one, and its token ids.

        `must_fit` is False for a prompt that is only counted or will be truncated, which may exceed max_model_len.
        """
        if isinstance(prompt, list):
            if not must_fit:
                limits.check("the number of tokens", len(prompt), limits.TOKENIZED)
            return None, prompt
        tokenizer = self._intake.require_tokenizer("text")
        if add_special_tokens is None:
            add_special_tokens = isinstance(prompt, str)
        rendered = prompt if isinstance(prompt, str) else self._render(prompt)
        if not (text := rendered if isinstance(rendered, str) else rendered.text):
            return text, []
        max_tokens = self._intake.max_model_len if must_fit else limits.TOKENIZED
        limit = "max_model_len" if must_fit else "the limit for tokenizing or truncating"
        return text, tokenizer.encode(rendered, max_tokens, add_special_tokens=add_special_tokens, limit=limit)

    def _render(self, chat: Chat) -> RenderedChat:
        tokenizer = self._intake.require_tokenizer("chat")
        _warn_if_unused(chat, tokenizer.template(self._config.chat_template, chat.tools))
        return tokenizer.render_chat(
            chat.messages,
            chat_template=self._config.chat_template,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            tools=[tool.model_dump(exclude_none=True) for tool in chat.tools] or None,
            variables=self._config.default_chat_template_kwargs | chat.chat_template_kwargs,
        )


def _warn_if_unused(chat: Chat, template: str) -> None:
    """Warns about the parts of a chat that the template never mentions."""
    if chat.tools and "tools" not in template:
        warn_ignored("tools", "the chat template does not show them to the model")
    if any(name not in template for name in chat.chat_template_kwargs):
        warn_ignored("chat_template_kwargs, reasoning_effort or documents", "the chat template has no such variable")


def _grammar_length(constraint: StructuredOutputsParams) -> int:
    """Returns a constraint's length in characters. A schema or a list of choices counts as its compact JSON."""
    values = (value for value in vars(constraint).values() if value)
    return sum(len(value if isinstance(value, str) else to_json(value).decode()) for value in values)


def _max_logprobs(request: Request) -> int:
    """Returns how many log-probabilities the request can produce at most, over all its completions."""
    params = request.params
    counts = ((params.logprobs, request.max_tokens), (params.prompt_logprobs, len(request.prompt)))
    return params.n * sum((top + 1) * positions for top, positions in counts if top is not None)

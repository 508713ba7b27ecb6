"""The request bodies of the OpenAI API, as pydantic models, and their conversion to a `Call`.

Every field is either honoured, ignored with a line in the log, or refused. A null field counts as absent.
"""

from abc import abstractmethod
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, PlainValidator, TypeAdapter

from tpu_serve.errors import RequestError
from tpu_serve.sampling_params import MAX_LOGPROBS, SamplingParams
from tpu_serve.serving import limits
from tpu_serve.serving.call import Call, Chat, ChatFields, Prompt, StrictModel, ToolMode, warn_ignored
from tpu_serve.validation import reported_as

M = TypeVar("M", bound=BaseModel)
Fields = dict[str, Any]

# These fields are accepted with any value. The log says why each has no effect.
IGNORED = {
    "user": "nothing is kept by user",
    "safety_identifier": "nothing is kept by user",
    "metadata": "nothing is stored",
    "store": "nothing is stored",
    "service_tier": "there is one tier",
    "prediction": "it changes only the speed",
    "prompt_cache_key": "prefixes are found by their content; cache_salt keeps them apart",
    "prompt_cache_retention": "prefixes stay until their KV cache blocks are needed",
    "spaces_between_special_tokens": "text is decoded as the tokenizer has it",
    "guided_decoding_backend": "llguidance is the only one",
    "include_obfuscation": "streams are not padded",
}
# These fields are refused unless set to their default value. Each has that value and the advice for the client.
UNSUPPORTED: dict[str, tuple[Any, str]] = {
    "best_of": (1, "use n, and choose by the log-probabilities"),
    "use_beam_search": (False, "use n"),
    "length_penalty": (1, "it belongs to beam search"),
    "suffix": ("", "write the model's fill-in-the-middle tokens into the prompt"),
    "priority": (0, "requests share the engine equally"),
    "bad_words": ([], "use logit_bias or structured_outputs"),
    "allowed_token_ids": (None, "use logit_bias or structured_outputs"),
    "logits_processors": ([], "use logit_bias or structured_outputs"),
    "chat_template": (None, "start the server with --chat-template"),
    "functions": ([], "use tools"),
    "function_call": ("none", "use tool_choice"),
    "modalities": (["text"], "the output is text"),
    "mm_processor_kwargs": ({}, "start the server with --mm-processor-kwargs, or send a smaller image"),
    "prompt_embeds": (None, "send text or token ids"),
    "kv_transfer_params": ({}, "prefill and decode run on the same server"),
}


def _read_fields(body: bytes) -> Fields:
    return _effective_fields(limits.parse_object("the body", body))


def _effective_fields(fields: Fields) -> Fields:
    """Returns the fields that are not null, ignored or unsupported. An unsupported one must have its default value."""
    fields = {name: value for name, value in fields.items() if value is not None}
    for name in fields.keys() & IGNORED.keys():
        warn_ignored(name, IGNORED[name])
        del fields[name]
    for name in fields.keys() & UNSUPPORTED.keys():
        default, advice = UNSUPPORTED[name]
        if fields[name] != default:
            raise RequestError(f"{name} is not supported; {advice}")
        del fields[name]
    return fields


def _validate(model: type[M], fields: Any, subject: str = "") -> M:
    with reported_as(RequestError, subject):
        return model.model_validate(fields)


class StreamOptions(StrictModel):
    """The `stream_options` object."""

    include_usage: bool = False
    continuous_usage_stats: bool = False

    @classmethod
    def parse(cls, value: Any) -> Self:
        return _validate(cls, _effective_fields(value) if isinstance(value, dict) else value, "stream_options")


class ReplyOptions(StrictModel):
    """The fields that shape the reply. Only these are kept while the call runs, since the others can be large."""

    model: str | None = None
    request_id: Annotated[str, Field(max_length=256)] | None = None
    stream: bool = False
    stream_options: Annotated[StreamOptions, BeforeValidator(StreamOptions.parse)] = Field(
        default_factory=StreamOptions
    )
    echo: bool = False
    include_reasoning: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: Any = None  # also a sampling parameter, which `SamplingParams` checks


class GenerationRequest(ReplyOptions, extra="ignore"):
    """The fields that the two completion routes share.

    A body may also have any field of `SamplingParams`. Those, and the fields typed `Any` that feed them, are checked
    later by `Preparer.sampling_params`, which bounds their sizes and adds the model's defaults first.
    """

    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    cache_salt: str | None = None
    response_format: Any = None
    structured_outputs: Any = None
    # These are vLLM's older names for the fields of structured_outputs.
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None

    @classmethod
    def parse(cls, body: bytes) -> tuple[Call, ReplyOptions]:
        """Validates a body, and splits it into the work to do and the options for the reply."""
        fields, declared, sampling_names = _read_fields(body), cls.model_fields, SamplingParams.model_fields
        request = _validate(cls, fields)
        call = request.to_call({name: fields[name] for name in sampling_names if name in fields})
        # extra="forbid" would build an error for each unknown field, and a body can have a million.
        known = declared.keys() | sampling_names.keys()
        if (unknown := min((name for name in fields if name not in known), default=None)) is not None:
            raise RequestError(f"{unknown} is not a supported field")
        return call, ReplyOptions.model_construct(**vars(request))  # This keeps only the fields that it declares.

    @abstractmethod
    def to_call(self, sampling: Fields) -> Call:
        """Builds the call. `sampling` has those of the body's fields that `SamplingParams` has too."""

    def _call(self, prompts: list[Prompt], sampling: Fields, default_max_tokens: int | None) -> Call:
        sampling = sampling | {"structured_outputs": self._constraint() or None}
        return Call(
            prompts=prompts,
            sampling={name: value for name, value in sampling.items() if value is not None},
            default_max_tokens=default_max_tokens,
            add_special_tokens=self.add_special_tokens,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            cache_salt=self.cache_salt,
            score_only=self.echo and sampling.get("max_tokens") == 0,
        )

    def _constraint(self) -> Any:
        """Returns the value for `structured_outputs`, from whichever of its three spellings the client used."""
        guided = {
            "json": self.guided_json,
            "regex": self.guided_regex,
            "choice": self.guided_choice,
            "grammar": self.guided_grammar,
        }
        constraints = [{kind: value} for kind, value in guided.items() if value is not None]
        if self.structured_outputs is not None:
            constraints.append(self.structured_outputs)
        match self.response_format:
            case None | {"type": "text"}:
                pass
            case {"type": "json_object"}:
                constraints.append({"json_object": True})
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                constraints.append({"json": schema})
            case _:
                raise RequestError(
                    "response_format needs the type text, json_object, or json_schema with json_schema.schema"
                )
        if len(constraints) > 1:
            raise RequestError("give only one of response_format, structured_outputs and the guided fields")
        return constraints[0] if constraints else None


def _as_prompt_list(prompt: Any) -> list[Prompt]:
    """Returns one prompt or several as a list. A pydantic union would copy and check millions of token ids."""
    if isinstance(prompt, str):
        return [prompt]
    if not isinstance(prompt, list):
        raise RequestError("prompt must be a string, a list of token ids, or a list of either")
    return prompt if prompt and all(isinstance(each, str | list) for each in prompt) else [prompt]


class CompletionRequest(GenerationRequest):
    """The body of POST /v1/completions."""

    prompt: Annotated[Any, AfterValidator(_as_prompt_list), Field(validate_default=True)] = None

    def to_call(self, sampling: Fields) -> Call:
        if self.echo:  # An echoed prompt gets log-probabilities too, if the output does.
            sampling = {"prompt_logprobs": sampling.get("logprobs")} | sampling
        return self._call(self.prompt, sampling, default_max_tokens=16)


class NamedFunction(StrictModel):
    """The function within a `NamedToolChoice`."""

    name: str


class NamedToolChoice(StrictModel):
    """A `tool_choice` that forces a call of one tool."""

    type: Literal["function"] = "function"
    function: NamedFunction


_TOOL_MODE = TypeAdapter[ToolMode](ToolMode)


def _as_tool_choice(value: Any) -> ToolMode | NamedToolChoice:
    """Validates an object as a named tool and anything else as a mode. A union would report the errors of both."""
    if isinstance(value, dict):
        return _validate(NamedToolChoice, value, "tool_choice")
    return _TOOL_MODE.validate_python(value)


class ChatRequestFields(ChatFields):
    """The fields that describe a conversation, in a chat completion or in a request to tokenize one."""

    tool_choice: Annotated[ToolMode | NamedToolChoice, PlainValidator(_as_tool_choice)] = "auto"
    # These two are passed on to the chat template as variables.
    documents: Any = None
    reasoning_effort: Any = None

    def to_chat(self) -> Chat:
        fields = {name: getattr(self, name) for name in ChatFields.model_fields}
        variables = {"documents": self.documents, "reasoning_effort": self.reasoning_effort}
        fields["chat_template_kwargs"] |= {name: value for name, value in variables.items() if value is not None}
        choice = self.tool_choice
        mode, name = ("required", choice.function.name) if isinstance(choice, NamedToolChoice) else (choice, None)
        return Chat.model_construct(**fields, tool_choice=mode, tool_name=name)  # Validating again would copy them.


class ChatCompletionRequest(GenerationRequest, ChatRequestFields, extra="ignore"):
    """The body of POST /v1/chat/completions."""

    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    max_completion_tokens: Any = None  # OpenAI's newer name for max_tokens, which it overrides

    def to_call(self, sampling: Fields) -> Call:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        sampling = sampling | {"logprobs": self.top_logprobs if self.logprobs else None}
        if self.max_completion_tokens is not None:
            sampling["max_tokens"] = self.max_completion_tokens
        return self._call([self.to_chat()], sampling, default_max_tokens=None)


class TokenizeRequest(StrictModel):
    """The fields that both forms of POST /tokenize share."""

    model: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    @staticmethod
    def parse(body: bytes) -> "TokenizeRequest":
        fields = _read_fields(body)
        if "messages" in fields:
            return _validate(TokenizeChatRequest, fields)
        if not isinstance(fields.get("prompt"), str):
            raise RequestError("give prompt, a string, or messages")
        return _validate(TokenizeCompletionRequest, fields)

    @abstractmethod
    def to_prompt(self) -> Prompt: ...


class TokenizeCompletionRequest(TokenizeRequest):
    """The body of POST /tokenize for a text."""

    prompt: str

    def to_prompt(self) -> Prompt:
        return self.prompt


class TokenizeChatRequest(TokenizeRequest, ChatRequestFields):
    """The body of POST /tokenize for a conversation."""

    def to_prompt(self) -> Prompt:
        return self.to_chat()


class DetokenizeRequest(StrictModel):
    """The body of POST /detokenize."""

    tokens: list[Any]  # The engine's intake checks the ids.
    model: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        return _validate(cls, _read_fields(body))

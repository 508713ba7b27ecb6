"""OpenAI's request bodies, read as calls. Each field is honoured, ignored with a line in the log, or refused."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field

from tpu_serve.errors import RequestError
from tpu_serve.sampling_params import MAX_LOGPROBS, SamplingParams
from tpu_serve.serving import limits
from tpu_serve.serving.call import Call, Chat, Source, Strict, note_ignored
from tpu_serve.validation import reported_as

M = TypeVar("M", bound=BaseModel)
Fields = dict[str, Any]

IGNORED = {
    "user": "nothing is kept by user",
    "safety_identifier": "nothing is kept by user",
    "metadata": "nothing is stored",
    "store": "nothing is stored",
    "service_tier": "there is one tier",
    "prediction": "it changes only the speed",
    "prompt_cache_key": "prefixes are found by their content; cache_salt keeps them apart",
    "prompt_cache_retention": "prefixes stay until their pages are needed",
    "spaces_between_special_tokens": "text is decoded as the tokenizer has it",
    "guided_decoding_backend": "llguidance is the only one",
    "include_obfuscation": "streams are not padded",
}
REFUSED: dict[str, tuple[Any, str]] = {  # the value that asks for nothing, and what to do instead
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
GUIDED = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}  # vLLM's older names
TEMPLATE_VARIABLES = ("documents", "reasoning_effort")


class Reply(Strict):
    """The fields that shape the reply rather than the work."""

    model: str | None = None
    request_id: Annotated[str, Field(max_length=256)] | None = None
    stream: bool = False
    echo: bool = False
    include_reasoning: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _ChatLogprobs(Strict):
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0


class _Named(Strict):
    name: str


class _NamedTool(Strict):
    type: Literal["function"] = "function"
    function: _Named


class Parsed(Strict):
    call: Call
    reply: Reply
    stream_options: StreamOptions
    shows_prompt_logprobs: bool  # in a field of their own


class TokenizeRequest(Strict):
    source: Any
    model: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Strict):
    tokens: list[Any]
    model: str | None = None


def read_completion(body: bytes) -> Parsed:
    fields = _fields(body)
    sources = _prompts(fields.pop("prompt", None))
    parsed = _parse(fields, sources, default_max_tokens=16)
    if parsed.reply.echo and "logprobs" in parsed.call.sampling:
        parsed.call.sampling.setdefault("prompt_logprobs", parsed.call.sampling["logprobs"])
    return parsed


def read_chat(body: bytes) -> Parsed:
    fields = _fields(body)
    chat, wanted = _chat(fields), _take(_ChatLogprobs, fields)
    if wanted.logprobs:
        fields["logprobs"] = wanted.top_logprobs
    elif wanted.top_logprobs:
        raise RequestError("top_logprobs needs logprobs to be true")
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    return _parse(fields, [chat], default_max_tokens=None)


def read_tokenize(body: bytes) -> TokenizeRequest:
    fields = _fields(body)
    source = _chat(fields) if "messages" in fields else fields.pop("prompt", None)
    if not isinstance(source, str | Chat):
        raise RequestError("give prompt, a string, or messages")
    return _validate(TokenizeRequest, fields | {"source": source})


def read_detokenize(body: bytes) -> DetokenizeRequest:
    return _validate(DetokenizeRequest, _fields(body))


def _fields(body: bytes) -> Fields:
    return _screened(limits.parse_object("the body", body))


def _screened(given: Fields) -> Fields:
    """Without the fields that are null, ignored, or ask for nothing."""
    fields = {name: value for name, value in given.items() if value is not None}
    for name in fields.keys() & IGNORED.keys():
        note_ignored(name, IGNORED[name])
        del fields[name]
    for name in fields.keys() & REFUSED.keys():
        harmless, instead = REFUSED[name]
        if fields.pop(name) != harmless:
            raise RequestError(f"{name} is not supported; {instead}")
    return fields


def _parse(fields: Fields, sources: list[Source], default_max_tokens: int | None) -> Parsed:
    reply, options = _take(Reply, fields), fields.pop("stream_options", {})
    options = _validate(StreamOptions, _screened(options) if isinstance(options, dict) else options, "stream_options")
    if form := _structured_outputs(fields):
        fields["structured_outputs"] = form
    sampling = _pop(fields, *SamplingParams.model_fields)
    call = _validate(
        Call, _only(fields, "add_special_tokens", "truncate_prompt_tokens", "cache_salt") | {"sources": sources}
    )
    call.sampling, call.default_max_tokens = sampling, default_max_tokens
    call.score_only = reply.echo and sampling.get("max_tokens") == 0
    return Parsed(call=call, reply=reply, stream_options=options, shows_prompt_logprobs="prompt_logprobs" in sampling)


def _prompts(prompt: Any) -> list[Source]:
    if isinstance(prompt, str):
        return [prompt]
    if not isinstance(prompt, list):
        raise RequestError("prompt must be a string, a list of token ids, or a list of either")
    return prompt if prompt and all(isinstance(each, str | list) for each in prompt) else [prompt]


def _chat(fields: Fields) -> Chat:
    own = _pop(fields, *Chat.model_fields.keys() - {"tool_name"})
    if isinstance(own.get("tool_choice"), dict):
        name = _validate(_NamedTool, own["tool_choice"], "tool_choice").function.name
        own |= {"tool_choice": "required", "tool_name": name}
    chat = _validate(Chat, own)
    chat.chat_template_kwargs |= _pop(fields, *TEMPLATE_VARIABLES)
    return chat


def _structured_outputs(fields: Fields) -> Any:
    forms = [{GUIDED[name]: value} for name, value in _pop(fields, *GUIDED).items()]
    forms += _pop(fields, "structured_outputs").values()
    match fields.pop("response_format", {"type": "text"}):
        case {"type": "text"}:
            pass
        case {"type": "json_object"}:
            forms.append({"json_object": True})
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            forms.append({"json": schema})
        case _:
            raise RequestError(
                "response_format needs the type text, json_object, or json_schema with json_schema.schema"
            )
    if len(forms) > 1:
        raise RequestError("give only one of response_format, structured_outputs and the guided fields")
    return forms[0] if forms else None


def _pop(fields: Fields, *names: str) -> Fields:
    return {name: fields.pop(name) for name in names if name in fields}


def _only(fields: Fields, *names: str) -> Fields:
    if unknown := fields.keys() - set(names):
        raise RequestError(f"{min(unknown)} is not a supported field")
    return fields


def _take(model: type[M], fields: Fields) -> M:
    return _validate(model, _pop(fields, *model.model_fields))


def _validate(model: type[M], fields: Any, subject: str = "") -> M:
    with reported_as(RequestError, subject):
        return model.model_validate(fields)

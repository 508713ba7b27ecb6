"""Serializes choices and errors as OpenAI's replies. A streamed chunk is a reply that holds only a delta."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, ClassVar

from pydantic_core import to_json
from starlette.responses import JSONResponse, Response

from tpu_serve.engine.intake import Intake
from tpu_serve.engine.request import Request
from tpu_serve.engine.text.messages import text_of
from tpu_serve.outputs import Logprob
from tpu_serve.serving.call import Call, CallError, Chat, Choice, Usage, top_logprobs
from tpu_serve.serving.http.requests import ReplyOptions

Json = dict[str, Any]

CONTINUATION_BYTES = range(0x80, 0xC0)  # the UTF-8 bytes that do not begin a character
POSITIONS_DEPTH = 3  # The lists of positions are three levels down: the choice, its logprobs object, the list.


def _event(data: bytes) -> bytes:
    """Frames data as a server-sent event."""
    return b"data: %b\n\n" % data


def _to_json_in_slices(value: Any, depth: int) -> bytes:
    """Encodes a value as JSON, taking the lists in its top `depth` levels a slice at a time.

    The encoder holds the GIL, and would hold it for seconds over a long list of positions.
    """
    if depth and isinstance(value, dict):
        return b"{%b}" % b",".join(
            b"%b:%b" % (to_json(str(k)), _to_json_in_slices(v, depth - 1)) for k, v in value.items()
        )
    if depth and isinstance(value, list):
        return b"[%b]" % b",".join(_to_json_in_slices(value[i : i + 128], 0)[1:-1] for i in range(0, len(value), 128))
    return to_json(value, inf_nan_mode="null")


def error_response(error: CallError, headers: dict[str, str] | None = None) -> Response:
    standard = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
    return JSONResponse(_error_body(error), error.status, headers or standard.get(error.status))


def error_event(error: CallError) -> bytes:
    """Returns the event that reports an error in a stream that has already begun."""
    return _event(to_json(_error_body(error)))


def _error_body(error: CallError) -> Json:
    kinds = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
    kind = kinds.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.status.value}}


class ReplyWriter(ABC):
    """Serializes the reply to one call. A subclass supplies the route's own fields of a choice."""

    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # the `object` field of a full reply, and of a streamed chunk

    def __init__(self, call: Call, options: ReplyOptions, model: str, usage: Usage, intake: Intake) -> None:
        self.options, self.usage, self.intake = options, usage, intake
        head = {
            "id": f"{self.id_prefix}-{self.options.request_id or uuid.uuid4().hex}",
            "object": self.objects[self.options.stream],
            "created": int(time.time()),
            "model": model,
        }
        self._head = to_json(head).removesuffix(b"}") + b',"choices":['

    def choices(self, choices: list[Choice]) -> bytes:
        """Serializes one batch of the choices of a reply that is not streamed."""
        return b",".join(map(self._choice, choices))

    def full_reply(self, batches: list[bytes]) -> list[bytes]:
        """Wraps the batches from `choices` in a reply. It stays in parts, because joining them would copy it."""
        first, *later = batches
        if not later:
            return [self._envelope(first, with_usage=True)]
        return [self._head, first, *(part for batch in later for part in (b",", batch)), self._tail(with_usage=True)]

    def events(self, choices: list[Choice]) -> bytes:
        """Serializes each delta as one event of a stream."""
        continuous = self.options.stream_options.continuous_usage_stats
        return b"".join(_event(self._envelope(self._choice(choice), continuous)) for choice in choices)

    def last_events(self) -> bytes:
        usage = _event(self._envelope(b"", with_usage=True)) if self.options.stream_options.include_usage else b""
        return usage + _event(b"[DONE]")

    @abstractmethod
    def content(self, choice: Choice) -> Json:
        """Returns the fields of a choice that differ between the routes, `logprobs` among them."""

    def token_text(self, token: int, entry: Logprob | None = None) -> str:
        """Returns the string that stands for a token in log-probabilities."""
        if self.options.return_tokens_as_token_ids or not self.intake.tokenizer:
            return f"token_id:{token}"
        return entry.decoded_token or "" if entry else self.intake.tokenizer.context_decoder.text_of(token)

    def token_bytes(self, token: int, entry: Logprob | None) -> bytes:
        """Returns a token's raw bytes, from which a client can rebuild a character that spans several tokens."""
        known = entry is None or entry.decoded_token
        return self.intake.grammars.vocabulary.decode_bytes([token]) if self.intake.grammars and known else b""

    def _envelope(self, choices: bytes, with_usage: bool) -> bytes:
        return self._head + choices + self._tail(with_usage)

    def _tail(self, with_usage: bool) -> bytes:
        return b'],"usage":%b}' % to_json(self._usage()) if with_usage else b"]}"

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.usage.prompt_tokens,
            "completion_tokens": self.usage.completion_tokens,
            "total_tokens": self.usage.prompt_tokens + self.usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.usage.cached_tokens},
        }

    def _choice(self, choice: Choice) -> bytes:
        fields = {"index": choice.index, **self.content(choice)}
        fields |= {"finish_reason": choice.finish_reason, "stop_reason": choice.stop_reason}
        if self.options.return_token_ids:
            fields["token_ids"] = choice.token_ids
            fields["prompt_token_ids"] = choice.request.prompt if choice.first else None
        if self.options.prompt_logprobs is not None and choice.first:
            fields["prompt_logprobs"] = choice.request.prompt_logprobs
        return _to_json_in_slices(fields, POSITIONS_DEPTH if fields["logprobs"] or fields.get("prompt_logprobs") else 0)


def _prompt_text(intake: Intake, request: Request) -> str:
    return request.text or intake.require_tokenizer("echo").decode(request.prompt)


class CompletionWriter(ReplyWriter):
    """Serializes the reply of /v1/completions."""

    id_prefix, objects = "cmpl", ("text_completion", "text_completion")

    def __init__(self, call: Call, options: ReplyOptions, model: str, usage: Usage, intake: Intake) -> None:
        super().__init__(call, options, model, usage, intake)
        self._offsets: Counter[int] = Counter()  # the characters so far, by the choice's index
        # One cache entry is enough, because a prompt's completions are serialized one after another.
        self._prompt_text = lru_cache(1)(partial(_prompt_text, intake))

    def content(self, choice: Choice) -> Json:
        request, text = choice.request, choice.text
        tokens, positions = choice.token_ids, list[dict[int, Logprob] | None](choice.logprobs)
        if self.options.echo and choice.first:
            text = self._prompt_text(request) + text
            tokens, positions = request.prompt + tokens, (request.prompt_logprobs or []) + positions
        has_logprobs = request.params.logprobs is not None
        return {"text": text, "logprobs": self._logprobs(choice.index, tokens, positions) if has_logprobs else None}

    def _logprobs(self, index: int, tokens: list[int], positions: Sequence[dict[int, Logprob] | None]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, position in zip(tokens, positions, strict=True):
            entry, top = (position[token], self._top(token, position)) if position else (None, None)
            raw = self.token_bytes(token, entry)
            mid_character = bool(raw) and raw[0] in CONTINUATION_BYTES
            row = (
                self.token_text(token, entry),
                entry and entry.logprob,
                top,
                max(self._offsets[index] - mid_character, 0),
            )
            for column, value in zip(columns.values(), row, strict=True):
                column.append(value)
            self._offsets[index] += sum(byte not in CONTINUATION_BYTES for byte in raw)
        return columns

    def _top(self, token: int, position: dict[int, Logprob]) -> dict[str, float]:
        """Returns one position's top log-probabilities, keyed by each token's text.

        Tokens that are only part of a character all have the same text, so all but one of them are keyed by id.
        """
        owners, top = {self.token_text(token, position[token]): token}, {}
        for other, entry in top_logprobs(position, None):
            text = self.token_text(other, entry)
            top[text if owners.setdefault(text, other) == other else f"token_id:{other}"] = entry.logprob
        return top


class ChatWriter(ReplyWriter):
    """Serializes the reply of /v1/chat/completions."""

    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, call: Call, options: ReplyOptions, model: str, usage: Usage, intake: Intake) -> None:
        super().__init__(call, options, model, usage, intake)
        (chat,) = call.prompts
        self._last_message = chat.messages[-1] if options.echo and isinstance(chat, Chat) else {}

    def content(self, choice: Choice) -> Json:
        text = self._echoed() + choice.text if self.options.echo and choice.first else choice.text
        message: Json = {"role": "assistant"} if choice.first else {}
        if text or not self.options.stream:
            message["content"] = text or (None if choice.tool_calls or choice.reasoning else "")
        if choice.reasoning and self.options.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = choice.reasoning
        if choice.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                | ({"index": call.position} if self.options.stream else {})
                for call in choice.tool_calls
            ]
        return {"delta" if self.options.stream else "message": message, "logprobs": self._logprobs(choice)}

    def _echoed(self) -> str:
        """Returns the text that `echo` prepends. As in vLLM, that is the last message, if it is the assistant's."""
        last = self._last_message
        return text_of(last.get("content") or "") if last["role"] == "assistant" else ""

    def _logprobs(self, choice: Choice) -> Json | None:
        if (count := choice.request.params.logprobs) is None:
            return None
        return {
            "content": [
                self._entry(token, position[token])
                | {"top_logprobs": [self._entry(*other) for other in top_logprobs(position, count)]}
                for token, position in zip(choice.token_ids, choice.logprobs, strict=True)
            ]
        }

    def _entry(self, token: int, entry: Logprob) -> Json:
        raw = list(self.token_bytes(token, entry))
        return {"token": self.token_text(token, entry), "logprob": entry.logprob, "bytes": raw}

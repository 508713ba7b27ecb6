"""Choices, written as OpenAI's replies. A chunk of a stream is a reply that holds only what is new."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic_core import to_json

from tpu_serve.engine.intake import Intake
from tpu_serve.engine.messages import text_of
from tpu_serve.outputs import Logprob
from tpu_serve.serving.call import Choice, Usage, likeliest
from tpu_serve.serving.errors import CallError
from tpu_serve.serving.http.requests import Parsed

Json = dict[str, Any]

CONTINUATIONS = range(0x80, 0xC0)  # the bytes of UTF-8 that begin no character
TO_POSITIONS = 5  # levels: the reply, its choices, a choice, its log-probabilities, their list


def event(content: Json) -> bytes:
    return b"data: " + _encode(content) + b"\n\n"


def _encode(envelope: Json) -> bytes:
    heavy = any(choice["logprobs"] or choice.get("prompt_logprobs") for choice in envelope.get("choices", ()))
    return _in_slices(envelope, TO_POSITIONS if heavy else 0)


def _in_slices(value: Any, depth: int) -> bytes:
    """The encoder holds the interpreter's lock, and would hold it for seconds over a long list of positions."""
    if depth and isinstance(value, dict):
        return b"{%b}" % b",".join(b"%b:%b" % (to_json(str(k)), _in_slices(v, depth - 1)) for k, v in value.items())
    if depth == TO_POSITIONS - 1 and isinstance(value, list):
        return b"[%b]" % b",".join(_in_slices(choice, depth - 1) for choice in value)
    if depth and isinstance(value, list):
        return b"[%b]" % b",".join(_in_slices(value[i : i + 128], 0)[1:-1] for i in range(0, len(value), 128))
    return to_json(value, inf_nan_mode="null")


def error_body(error: CallError) -> Json:
    kinds = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
    kind = kinds.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.status.value}}


class Writer(ABC):
    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # whole, and streamed

    def __init__(self, parsed: Parsed, model: str, usage: Usage, intake: Intake) -> None:
        self.parsed, self.reply, self.usage, self.intake = parsed, parsed.reply, usage, intake
        self._head = {
            "id": f"{self.id_prefix}-{self.reply.request_id or uuid.uuid4().hex}",
            "object": self.objects[self.reply.stream],
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, choices: list[Choice]) -> bytes:
        return _encode(self._envelope(choices, with_usage=True))

    def events(self, choices: list[Choice]) -> bytes:
        continuous = self.parsed.stream_options.continuous_usage_stats
        return b"".join(event(self._envelope([choice], continuous)) for choice in choices)

    def last_events(self) -> bytes:
        usage = event(self._envelope([], with_usage=True)) if self.parsed.stream_options.include_usage else b""
        return usage + b"data: [DONE]\n\n"

    @abstractmethod
    def content(self, choice: Choice) -> Json: ...

    def token(self, token: int, entry: Logprob | None = None) -> str:
        if self.reply.return_tokens_as_token_ids or not self.intake.tokenizer:
            return f"token_id:{token}"
        return entry.decoded_token or "" if entry else self.intake.tokenizer.decode([token])

    def token_bytes(self, token: int, entry: Logprob | None) -> bytes:
        """The token's own, so that those of a character that spans tokens can be joined."""
        known = entry is None or entry.decoded_token
        return self.intake.grammars.vocabulary.decode_bytes([token]) if self.intake.grammars and known else b""

    def _envelope(self, choices: list[Choice], with_usage: bool) -> Json:
        envelope: Json = {**self._head, "choices": [self._choice(choice) for choice in choices]}
        if with_usage:
            envelope["usage"] = {
                "prompt_tokens": self.usage.prompt_tokens,
                "completion_tokens": self.usage.completion_tokens,
                "total_tokens": self.usage.prompt_tokens + self.usage.completion_tokens,
                "prompt_tokens_details": {"cached_tokens": self.usage.cached_tokens},
            }
        return envelope

    def _choice(self, choice: Choice) -> Json:
        written = {"index": choice.index, **self.content(choice)}
        written |= {"finish_reason": choice.finish_reason, "stop_reason": choice.stop_reason}
        if self.reply.return_token_ids:
            written["token_ids"] = choice.token_ids
            written["prompt_token_ids"] = choice.request.prompt if choice.first else None
        if self.parsed.shows_prompt_logprobs and choice.first:
            written["prompt_logprobs"] = choice.request.prompt_logprobs
        return written


class CompletionWriter(Writer):
    id_prefix, objects = "cmpl", ("text_completion", "text_completion")

    def __init__(self, parsed: Parsed, model: str, usage: Usage, intake: Intake) -> None:
        super().__init__(parsed, model, usage, intake)
        self._offsets: Counter[int] = Counter()

    def content(self, choice: Choice) -> Json:
        request, text = choice.request, choice.text
        tokens, positions = choice.token_ids, list[dict[int, Logprob] | None](choice.logprobs)
        if self.reply.echo and choice.first:
            text = (request.text or self.intake.require_tokenizer("echo").decode(request.prompt)) + text
            tokens, positions = request.prompt + tokens, (request.prompt_logprobs or []) + positions
        wanted = request.params.logprobs is not None
        return {"text": text, "logprobs": self._logprobs(choice.index, tokens, positions) if wanted else None}

    def _logprobs(self, index: int, tokens: list[int], positions: Sequence[dict[int, Logprob] | None]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, position in zip(tokens, positions, strict=True):
            own, top = position[token] if position else None, dict[str, float]()
            for other, entry in likeliest(position or {}, None):
                top.setdefault(self.token(other, entry), entry.logprob)  # parts of characters all read alike
            spelled = self.token_bytes(token, own)
            within = bool(spelled) and spelled[0] in CONTINUATIONS
            row = (self.token(token, own), own and own.logprob, top or None, max(self._offsets[index] - within, 0))
            for column, value in zip(columns.values(), row, strict=True):
                column.append(value)
            self._offsets[index] += sum(byte not in CONTINUATIONS for byte in spelled)
        return columns


class ChatWriter(Writer):
    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def content(self, choice: Choice) -> Json:
        text = self._echoed() + choice.text if self.reply.echo and choice.first else choice.text
        message: Json = {"role": "assistant"} if choice.first else {}
        if text or not self.reply.stream:
            message["content"] = text or (None if choice.tool_calls or choice.reasoning else "")
        if choice.reasoning and self.reply.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = choice.reasoning
        if choice.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                | ({"index": call.position} if self.reply.stream else {})
                for call in choice.tool_calls
            ]
        return {"delta" if self.reply.stream else "message": message, "logprobs": self._logprobs(choice)}

    def _echoed(self) -> str:
        """As in vLLM: the last message, if it is the assistant's."""
        last = self.parsed.call.sources[0].messages[-1]
        return text_of(last.get("content") or "") if last["role"] == "assistant" else ""

    def _logprobs(self, choice: Choice) -> Json | None:
        if (count := choice.request.params.logprobs) is None:
            return None
        return {
            "content": [
                self._entry(token, position[token])
                | {"top_logprobs": [self._entry(*other) for other in likeliest(position, count)]}
                for token, position in zip(choice.token_ids, choice.logprobs, strict=True)
            ]
        }

    def _entry(self, token: int, entry: Logprob) -> Json:
        own = list(self.token_bytes(token, entry))
        return {"token": self.token(token, entry), "logprob": entry.logprob, "bytes": own}

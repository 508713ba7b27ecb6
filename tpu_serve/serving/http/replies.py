"""Choices, written as OpenAI's replies. A chunk of a stream is a reply that holds only what is new."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, ClassVar

from pydantic_core import to_json

from tpu_serve.engine.intake import Intake
from tpu_serve.engine.request import Request
from tpu_serve.engine.text.messages import text_of
from tpu_serve.outputs import Logprob
from tpu_serve.serving.call import Choice, Usage, likeliest
from tpu_serve.serving.errors import CallError
from tpu_serve.serving.http.requests import Parsed

Json = dict[str, Any]

CONTINUATIONS = range(0x80, 0xC0)  # the bytes of UTF-8 that begin no character
TO_POSITIONS = 3  # levels: a choice, its log-probabilities, their list


def event(content: Json) -> bytes:
    return _framed(to_json(content))


def _framed(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def _in_slices(value: Any, depth: int) -> bytes:
    """The encoder holds the interpreter's lock, and would hold it for seconds over a long list of positions."""
    if depth and isinstance(value, dict):
        return b"{%b}" % b",".join(b"%b:%b" % (to_json(str(k)), _in_slices(v, depth - 1)) for k, v in value.items())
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
        head = {
            "id": f"{self.id_prefix}-{self.reply.request_id or uuid.uuid4().hex}",
            "object": self.objects[self.reply.stream],
            "created": int(time.time()),
            "model": model,
        }
        self._head = to_json(head).removesuffix(b"}") + b',"choices":['

    def choices(self, choices: list[Choice]) -> bytes:
        return b",".join(map(self._choice, choices))

    def whole(self, batches: list[bytes]) -> list[bytes]:
        """The reply around what `choices` has written. It stays in parts, as joining them would copy it."""
        first, *later = batches
        if not later:
            return [self._envelope(first, with_usage=True)]
        return [self._head, first, *(part for batch in later for part in (b",", batch)), self._tail(with_usage=True)]

    def events(self, choices: list[Choice]) -> bytes:
        continuous = self.parsed.stream_options.continuous_usage_stats
        return b"".join(_framed(self._envelope(self._choice(choice), continuous)) for choice in choices)

    def last_events(self) -> bytes:
        usage = _framed(self._envelope(b"", with_usage=True)) if self.parsed.stream_options.include_usage else b""
        return usage + _framed(b"[DONE]")

    @abstractmethod
    def content(self, choice: Choice) -> Json: ...

    def token(self, token: int, entry: Logprob | None = None) -> str:
        if self.reply.return_tokens_as_token_ids or not self.intake.tokenizer:
            return f"token_id:{token}"
        return entry.decoded_token or "" if entry else self.intake.tokenizer.in_context.text_of(token)

    def token_bytes(self, token: int, entry: Logprob | None) -> bytes:
        """The token's own, so that those of a character that spans tokens can be joined."""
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
        written = {"index": choice.index, **self.content(choice)}
        written |= {"finish_reason": choice.finish_reason, "stop_reason": choice.stop_reason}
        if self.reply.return_token_ids:
            written["token_ids"] = choice.token_ids
            written["prompt_token_ids"] = choice.request.prompt if choice.first else None
        if self.parsed.shows_prompt_logprobs and choice.first:
            written["prompt_logprobs"] = choice.request.prompt_logprobs
        return _in_slices(written, TO_POSITIONS if written["logprobs"] or written.get("prompt_logprobs") else 0)


def _prompt_text(intake: Intake, request: Request) -> str:
    return request.text or intake.require_tokenizer("echo").decode(request.prompt)


class CompletionWriter(Writer):
    id_prefix, objects = "cmpl", ("text_completion", "text_completion")

    def __init__(self, parsed: Parsed, model: str, usage: Usage, intake: Intake) -> None:
        super().__init__(parsed, model, usage, intake)
        self._offsets: Counter[int] = Counter()
        self._prompt_text = lru_cache(1)(partial(_prompt_text, intake))  # a prompt's completions come together

    def content(self, choice: Choice) -> Json:
        request, text = choice.request, choice.text
        tokens, positions = choice.token_ids, list[dict[int, Logprob] | None](choice.logprobs)
        if self.reply.echo and choice.first:
            text = self._prompt_text(request) + text
            tokens, positions = request.prompt + tokens, (request.prompt_logprobs or []) + positions
        wanted = request.params.logprobs is not None
        return {"text": text, "logprobs": self._logprobs(choice.index, tokens, positions) if wanted else None}

    def _logprobs(self, index: int, tokens: list[int], positions: Sequence[dict[int, Logprob] | None]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, position in zip(tokens, positions, strict=True):
            own, top = (position[token], self._top(token, position)) if position else (None, None)
            spelled = self.token_bytes(token, own)
            within = bool(spelled) and spelled[0] in CONTINUATIONS
            row = (self.token(token, own), own and own.logprob, top, max(self._offsets[index] - within, 0))
            for column, value in zip(columns.values(), row, strict=True):
                column.append(value)
            self._offsets[index] += sum(byte not in CONTINUATIONS for byte in spelled)
        return columns

    def _top(self, token: int, position: dict[int, Logprob]) -> dict[str, float]:
        """The keys are texts, and parts of characters all read alike. All but one of those go by their ids instead."""
        owners, top = {self.token(token, position[token]): token}, {}
        for other, entry in likeliest(position, None):
            text = self.token(other, entry)
            top[text if owners.setdefault(text, other) == other else f"token_id:{other}"] = entry.logprob
        return top


class ChatWriter(Writer):
    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, parsed: Parsed, model: str, usage: Usage, intake: Intake) -> None:
        super().__init__(parsed, model, usage, intake)
        self._last_message = parsed.call.sources[0].messages[-1] if self.reply.echo else {}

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
        last = self._last_message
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

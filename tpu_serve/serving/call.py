"""The types that every protocol shares: a `Call` goes in, and `Choice`s or a `CallError` come out."""

import functools
import logging
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from tpu_serve.engine.request import Request
from tpu_serve.engine.text.messages import images_of
from tpu_serve.errors import RequestError, TpuServeError
from tpu_serve.outputs import Logprob
from tpu_serve.serving import limits
from tpu_serve.serving.parsers.tool_calls import ToolCall

logger = logging.getLogger(__name__)

MAX_ERROR_LENGTH = 600  # An error message may quote the request, and gRPC sends the message in a header.

ToolMode = Literal["none", "auto", "required"]


class StrictModel(BaseModel):
    """A model that converts no types and refuses unknown fields."""

    model_config = ConfigDict(strict=True, extra="forbid")


class Function(StrictModel, extra="allow"):
    """A function that the model may call. Unknown fields are kept, because the chat template shows them."""

    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(StrictModel, extra="allow"):
    """An entry of OpenAI's `tools` list."""

    type: Literal["function"] = "function"
    function: Function


class ChatFields(StrictModel):
    """The fields of a chat that HTTP requests spell in the same way as `Chat`."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)]
    tools: Annotated[list[Tool], Field(max_length=limits.TOOLS, fail_fast=True)] = []
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class Chat(ChatFields):
    """A conversation, with everything else that the chat template needs to render it as a prompt."""

    tool_choice: ToolMode = "auto"
    tool_name: str | None = None  # the one tool that must be called

    def tool_schemas(self) -> dict[str, dict[str, Any]]:
        """Returns the JSON schema of each tool's parameters, by the tool's name."""
        return {tool.function.name: tool.function.parameters or {} for tool in self.tools}


Prompt = str | list[int] | Chat


@dataclass(kw_only=True)
class Call:
    """One API call that asks for completions, in a form that is independent of its protocol."""

    prompts: list[Prompt]  # Token ids are not yet checked; the engine's intake does that.
    images: list[bytes] = field(default_factory=list)  # for the placeholders in a prompt that is not a chat
    sampling: dict[str, Any]  # the `SamplingParams` that the client set, not yet checked
    default_max_tokens: int | None = None  # applies if neither the client nor the model's defaults set max_tokens
    add_special_tokens: bool | None = None  # None adds them to text, but not to a chat, whose template has them.
    truncate_prompt_tokens: int | None = None  # keeps this many of the last tokens; -1 keeps as many as fit
    cache_salt: str | None = None
    grammar_from_first_token: bool = False  # applies the grammar at once, even if there is a reasoning parser
    score_only: bool = False  # returns the prompt's log-probabilities and no output

    def has_grammar_or_images(self) -> bool:
        forces_tools = any(isinstance(prompt, Chat) and prompt.tool_choice == "required" for prompt in self.prompts)
        return forces_tools or "structured_outputs" in self.sampling or bool(self.images) or has_images(*self.prompts)


def has_images(*prompts: Prompt) -> bool:
    return any(images_of(prompt.messages) for prompt in prompts if isinstance(prompt, Chat))


@functools.cache
def warn_ignored(name: str, reason: str) -> None:
    """Logs, once per process, that a request field is ignored. Neither argument may come from a client."""
    logger.warning("The request field %s is ignored: %s.", name, reason)


@dataclass
class Choice:
    """The new output of one completion: a delta when streaming, and otherwise the sum of all its deltas.

    Both kinds of reply are built from the same deltas, so streaming cannot change the result.
    """

    index: int  # counted over all of the call's prompts
    request: Request
    first: bool  # whether this includes the completion's first delta
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    def estimated_bytes(self, repeats_prompt: bool) -> int:
        """Estimates this choice's size in a reply."""
        positions = len(self.logprobs) + self.first * len(self.request.prompt_logprobs or ())
        tokens = len(self.token_ids) + (self.first and repeats_prompt) * len(self.request.prompt)
        return 64 * positions + 4 * tokens

    def extend(self, later: "Choice") -> None:
        """Appends a later delta of the same completion."""
        self.text += later.text
        self.reasoning += later.reasoning
        self.tool_calls += later.tool_calls
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason


@dataclass
class Usage:
    """The token counts of one call."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0


def top_logprobs(position: dict[int, Logprob], count: int | None) -> list[tuple[int, Logprob]]:
    """Returns the `count` most likely tokens at one position, in order of rank. None returns them all."""
    return sorted(position.items(), key=lambda item: item[1].rank)[:count]


class CallError(TpuServeError):
    """The reason why a call ends without its result. The status is HTTP's; the gRPC side translates it."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message[:MAX_ERROR_LENGTH].encode(errors="replace").decode())
        self.status = status


def as_call_error(error: Exception) -> CallError:
    """Converts any exception to the error that the client sees. An unexpected one is logged and not revealed."""
    if isinstance(error, CallError):
        return error
    if isinstance(error, RequestError):
        return CallError(HTTPStatus.BAD_REQUEST, str(error))
    if isinstance(error, TpuServeError):
        return CallError(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))
    logger.error("A call failed because of a bug in tpu-serve.", exc_info=error)
    return CallError(HTTPStatus.INTERNAL_SERVER_ERROR, "the server failed on a bug of its own; its log has the details")

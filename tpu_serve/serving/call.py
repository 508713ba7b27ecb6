"""The one request type, and what comes back."""

import functools
import logging
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from tpu_serve.engine.request import Request
from tpu_serve.engine.text.messages import images_of
from tpu_serve.outputs import Logprob
from tpu_serve.serving import limits

logger = logging.getLogger(__name__)


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Function(Strict, extra="allow"):  # the template shows the model whatever else a tool has
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict, extra="allow"):
    type: Literal["function"] = "function"
    function: Function


class Chat(Strict):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)]
    tools: Annotated[list[Tool], Field(max_length=limits.TOOLS, fail_fast=True)] = []
    tool_choice: Literal["none", "auto", "required"] = "auto"
    tool_name: str | None = None  # the one tool that must be called
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}


Source = str | list[int] | Chat


class Call(Strict):
    sources: list[Any]  # each a Source; the engine's intake checks token ids
    images: list[bytes] = []  # for the placeholders in a prompt that is no chat
    sampling: dict[str, Any] = {}  # what the caller set; the model's defaults fill in the rest
    default_max_tokens: int | None = None  # if neither gives one
    add_special_tokens: bool | None = None  # unset: to text, but not to a chat, whose template has them
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None  # keep the last ones; -1 is as many as fit
    cache_salt: str | None = None
    grammar_from_first_token: bool = False  # whatever the reasoning parser
    score_only: bool = False  # the prompt's log-probabilities, and no output

    def has_grammar_or_images(self) -> bool:
        forces_tools = any(isinstance(source, Chat) and source.tool_choice == "required" for source in self.sources)
        return forces_tools or "structured_outputs" in self.sampling or bool(self.images) or has_images(*self.sources)


def has_images(*sources: Source) -> bool:
    return any(images_of(source.messages) for source in sources if isinstance(source, Chat))


class ToolCall(NamedTuple):
    position: int  # among the choice's calls
    id: str
    name: str
    arguments: str  # a JSON object


@dataclass
class Choice:
    """What is new in one completion. A whole answer is all its news added up, so streaming cannot change it."""

    index: int  # over all of the call's prompts
    request: Request
    first: bool
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    def reply_bytes(self, repeats_prompt: bool) -> int:
        """An estimate of its size in a reply."""
        positions = len(self.logprobs) + self.first * len(self.request.prompt_logprobs or ())
        tokens = len(self.token_ids) + (self.first and repeats_prompt) * len(self.request.prompt)
        return 64 * positions + 4 * tokens

    def extend(self, later: "Choice") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.tool_calls += later.tool_calls
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason


@dataclass
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0


def likeliest(position: dict[int, Logprob], count: int | None) -> list[tuple[int, Logprob]]:
    return sorted(position.items(), key=lambda item: item[1].rank)[:count]


@functools.cache
def note_ignored(name: str, reason: str) -> None:
    """Once for each field. Both arguments are our own words, never a client's."""
    logger.warning("The request field %s is ignored: %s.", name, reason)

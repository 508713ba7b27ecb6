"""The results of a request. The names and their meanings are the same as in vLLM."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import numpy as np
    from jaxtyping import Int16


@dataclass(frozen=True)
class Logprob:
    """The log-probability of one token at one position."""

    logprob: float
    rank: int  # 1 is the likeliest token
    decoded_token: str | None


@dataclass
class CompletionOutput:
    """One of a request's `n` completions. In a stream, the text, tokens and logprobs are only the new ones."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: Literal["stop", "length", "error"] | None = None
    stop_reason: int | str | None = None  # the stop string or stop token that matched, or the error's message
    routed_experts: "Int16[np.ndarray, 'tokens layers top_k'] | None" = field(default=None, compare=False, repr=False)


@dataclass
class RequestOutput:
    """The result of one request: its prompt and its completions."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int  # the number of prompt tokens that came from the prefix cache

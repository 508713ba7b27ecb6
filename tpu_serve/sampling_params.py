"""The sampling parameters of a request. The names and their meanings are the same as in vLLM."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, model_validator

from tpu_serve.errors import RequestError
from tpu_serve.validation import Count, Integer, Real, reported_as

MAX_LOGPROBS = 20


def _as_list(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


def _parse_int_key(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value  # JSON's keys are strings


_TokenId = Annotated[Integer, Field(ge=0)]
_Penalty = Annotated[Real, Field(ge=-2, le=2)]
_Bias = Annotated[Real, Field(ge=-100, le=100)]
_LogprobCount = Annotated[Integer, Field(ge=0, le=MAX_LOGPROBS)]


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """A constraint that the output must satisfy. Exactly one field must be set."""

    json: str | dict[str, Any] | None = None  # a JSON schema
    regex: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool | None = None

    def __post_init__(self) -> None:
        given = {name: value for name, value in vars(self).items() if value is not None and value is not False}
        if len(given) != 1:
            raise RequestError(f"structured_outputs needs exactly one of {', '.join(vars(self))}")
        if self.choice == []:
            raise RequestError("structured_outputs.choice is empty")
        for name, value in given.items():
            with reported_as(RequestError, f"structured_outputs.{name}"):
                TypeAdapter(self.__annotations__[name]).validate_python(value, strict=True)


class SamplingParams(BaseModel):
    """Controls how a request's tokens are sampled, and when it stops.

    The logits are processed in this order: the masks of disallowed tokens, `logit_bias`, the penalties, `temperature`,
    `min_p`, `top_k` and `top_p`.
    """

    model_config = ConfigDict(extra="forbid", validate_assignment=True, use_attribute_docstrings=True)

    n: Count = 1
    """The number of completions to generate for each prompt."""
    temperature: Annotated[Real, Field(ge=0)] = 1.0
    """The sampling temperature. 0 means greedy decoding."""
    top_p: Annotated[Real, Field(gt=0, le=1)] = 1.0
    """Sample from the smallest set of top tokens whose probabilities add up to this value."""
    top_k: Annotated[Integer, Field(ge=-1)] = 0
    """Sample from this many top tokens. 0 and -1 disable the filter."""
    min_p: Annotated[Real, Field(ge=0, le=1)] = 0.0
    """Drop the tokens whose probability is below this fraction of the top token's."""
    seed: Integer | None = None
    """Makes the request's sampling reproducible, whatever other requests are in the batch."""
    max_tokens: Count | None = 16
    """The maximum number of tokens to generate. None generates up to max_model_len."""
    min_tokens: Annotated[Integer, Field(ge=0)] = 0
    """The minimum number of tokens to generate before EOS or a stop can end the completion."""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)] = []
    """Strings that end a completion."""
    stop_token_ids: Annotated[list[_TokenId], BeforeValidator(_as_list)] = []
    """Token ids that end a completion."""
    include_stop_str_in_output: bool = False
    """Keep the stop string or stop token in the output text."""
    ignore_eos: bool = False
    """Keep generating after an end-of-sequence token."""
    presence_penalty: _Penalty = 0.0
    """A penalty subtracted from the logit of each token that has appeared in the output."""
    frequency_penalty: _Penalty = 0.0
    """A penalty subtracted from a token's logit once for each time that it has appeared in the output."""
    repetition_penalty: Annotated[Real, Field(gt=0)] = 1.0
    """Penalizes tokens in the prompt or the output: divides their positive logits and multiplies negative ones."""
    logit_bias: dict[Annotated[_TokenId, BeforeValidator(_parse_int_key)], _Bias] | None = None
    """Maps token ids to values that are added to their logits."""
    logprobs: _LogprobCount | None = None
    """Return the raw log-probability of each generated token, and those of this many top tokens."""
    prompt_logprobs: _LogprobCount | None = None
    """Return the log-probability of each prompt token, and those of this many top tokens."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the output text."""
    structured_outputs: StructuredOutputsParams | None = None
    """Constrain the output with one of json (a schema), regex, choice, grammar or json_object."""

    def __init__(self, **values: Any) -> None:
        with reported_as(RequestError):
            super().__init__(**values)

    def __setattr__(self, name: str, value: Any) -> None:
        SamplingParams(**dict(self) | {name: value})  # validates a copy first, so that an invalid value is never stored
        super().__setattr__(name, value)

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})")
        return self

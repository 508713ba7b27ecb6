"""How one request's tokens are chosen. Names and meanings are vLLM's."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, model_validator

from tpu_serve.errors import RequestError
from tpu_serve.validation import Count, Integer, Real, reported_as

MAX_LOGPROBS = 20


def _listed(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


def _numeral(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value  # JSON's keys are strings


_TokenId = Annotated[Integer, Field(ge=0)]
_Penalty = Annotated[Real, Field(ge=-2, le=2)]
_Bias = Annotated[Real, Field(ge=-100, le=100)]
_LogprobCount = Annotated[Integer, Field(ge=0, le=MAX_LOGPROBS)]


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form that the output must have. Exactly one field is given."""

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
    """Applied in this order: the masks, `logit_bias`, the penalties, `temperature`, `min_p`, `top_k`, `top_p`."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True, use_attribute_docstrings=True)

    n: Count = 1
    """The number of completions of each prompt."""
    temperature: Annotated[Real, Field(ge=0)] = 1.0
    """0 is greedy."""
    top_p: Annotated[Real, Field(gt=0, le=1)] = 1.0
    """Keep the fewest likeliest tokens whose probabilities reach this sum."""
    top_k: Annotated[Integer, Field(ge=-1)] = 0
    """Keep this many of the likeliest tokens. 0 and -1 keep all."""
    min_p: Annotated[Real, Field(ge=0, le=1)] = 0.0
    """Drop tokens that are less likely than this share of the likeliest."""
    seed: Integer | None = None
    """Makes the request's draws repeatable, whatever runs beside it."""
    max_tokens: Count | None = 16
    """The most tokens to generate. None runs to the end of the context."""
    min_tokens: Annotated[Integer, Field(ge=0)] = 0
    """Nothing stops a completion before it has this many tokens."""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)] = []
    """Strings that end a completion."""
    stop_token_ids: Annotated[list[_TokenId], BeforeValidator(_listed)] = []
    """Tokens that end a completion."""
    include_stop_str_in_output: bool = False
    """Keep the stop string or token in the text."""
    ignore_eos: bool = False
    """Go on past the model's end tokens."""
    presence_penalty: _Penalty = 0.0
    """Subtracted from the logit of each token that is in the output."""
    frequency_penalty: _Penalty = 0.0
    """Subtracted from a token's logit once for each time that it is in the output."""
    repetition_penalty: Annotated[Real, Field(gt=0)] = 1.0
    """Divides the positive logits, and multiplies the negative, of tokens in the prompt or the output."""
    logit_bias: dict[Annotated[_TokenId, BeforeValidator(_numeral)], _Bias] | None = None
    """Added to these tokens' logits."""
    logprobs: _LogprobCount | None = None
    """Report each generated token's raw log-probability, with those of this many likeliest tokens."""
    prompt_logprobs: _LogprobCount | None = None
    """The same for the prompt's tokens."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""
    structured_outputs: StructuredOutputsParams | None = None
    """The form of the output: one of json (a schema), regex, choice, grammar and json_object."""

    def __init__(self, **values: Any) -> None:
        with reported_as(RequestError):
            super().__init__(**values)

    def __setattr__(self, name: str, value: Any) -> None:
        SamplingParams(**dict(self) | {name: value})  # a refused value must not stay behind
        super().__setattr__(name, value)

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})")
        return self

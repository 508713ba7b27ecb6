"""A config's RoPE settings, and the frequencies that follow from them."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from jaxtyping import Float
from pydantic import BaseModel, Field, model_validator

from tpu_serve.layers.rope import Rope, frequencies
from tpu_serve.validation import Count, Positions, Positive, Real

Ratio = Annotated[Real, Field(ge=1e-9, le=1e9)]


class RopeSettings(BaseModel):
    rope_theta: Annotated[Real, Field(gt=1)]
    rope_type: Literal["default", "linear", "yarn", "llama3"] = "default"
    partial_rotary_factor: Annotated[Positive, Field(le=1)] = 1.0
    factor: Ratio = 1.0
    original_max_position_embeddings: Positions
    low_freq_factor: Positive = 1.0  # Llama 3's
    high_freq_factor: Positive = 4.0
    beta_fast: Ratio = 32.0  # YaRN's
    beta_slow: Ratio = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: Real | None = None
    mscale_all_dim: Real | None = None
    mrope_section: tuple[Count, Count, Count] = (24, 20, 20)
    mrope_interleaved: Literal[True] = True

    @staticmethod
    def gather(config: Mapping[str, Any]) -> dict[str, Any]:
        """Collects the settings: from rope_parameters (transformers 5), or the top level and rope_scaling (4)."""
        top = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
        found = {"original_max_position_embeddings": config.get("max_position_embeddings")}
        for section in (top, config.get("rope_parameters") or {}, config.get("rope_scaling") or {}):
            if not isinstance(section, Mapping):
                raise ValueError("rope_parameters and rope_scaling must be objects")
            given = {name: value for name, value in section.items() if value is not None}
            found |= ({"rope_type": given["type"]} if "type" in given else {}) | given
        return found

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.rope_type != "default" and "factor" not in self.model_fields_set:
            raise ValueError(f"rope scaling of type {self.rope_type!r} needs a factor")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must exceed low_freq_factor")
        return self

    def rope(self, head_size: int) -> Rope:
        width = int(head_size * self.partial_rotary_factor)
        plain = frequencies(self.rope_theta, width)
        stretched = self._stretched(plain, width)
        return Rope(tuple(plain * (1 - stretched + stretched / self.factor)), self._amplitude)

    def _stretched(self, plain: Float[np.ndarray, " half"], width: int) -> Float[np.ndarray, " half"]:
        """Returns how much of the scaling each frequency gets, from 0 to 1. High frequencies are left alone."""
        turns = plain * self.original_max_position_embeddings / (2 * math.pi)
        if self.rope_type == "llama3":
            return np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1, 0])
        if self.rope_type == "yarn":
            first, last = (
                width * math.log(turns[0] / n, self.rope_theta) / 2 for n in (self.beta_fast, self.beta_slow)
            )
            first, last = (math.floor(first), math.ceil(last)) if self.truncate else (first, last)
            first, last = max(first, 0), min(last, width - 1)
            return np.clip((np.arange(len(plain)) - first) / (last - first or 1e-3), 0, 1)
        return np.full(len(plain), float(self.rope_type == "linear"))

    @property
    def _amplitude(self) -> float:
        def gain(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(self.factor, 1))

        if self.rope_type != "yarn":
            return 1.0
        both = self.mscale and self.mscale_all_dim and gain(self.mscale) / gain(self.mscale_all_dim)
        return self.attention_factor or both or gain(1)

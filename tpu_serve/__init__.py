"""Serves quantized mixture-of-experts language models with JAX. The names below are the whole public interface."""

from typing import TYPE_CHECKING, Any

from tpu_serve.errors import CheckpointError, ConfigError, RequestError, TpuServeError
from tpu_serve.outputs import CompletionOutput, Logprob, RequestOutput
from tpu_serve.sampling_params import SamplingParams

if TYPE_CHECKING:
    from tpu_serve.engine.llm import LLM

__all__ = [
    "LLM",
    "CheckpointError",
    "CompletionOutput",
    "ConfigError",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "TpuServeError",
]


def __getattr__(name: str) -> Any:
    if name == "LLM":  # on first use, so that `tpu-serve --help` does not wait for JAX
        from tpu_serve.engine.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Serves quantized mixture-of-experts language models with JAX. The names below are the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tpu_serve.errors import CheckpointError, ConfigError, RequestError, TpuServeError
from tpu_serve.outputs import CompletionOutput, Logprob, RequestOutput
from tpu_serve.sampling_params import SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from tpu_serve.client import Client
    from tpu_serve.engine.llm import LLM

__all__ = [
    "LLM",
    "CheckpointError",
    "Client",
    "CompletionOutput",
    "ConfigError",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TpuServeError",
]


_ON_FIRST_USE = {"LLM": "engine.llm", "Client": "client"}  # so that `tpu-serve --help` waits for neither JAX nor gRPC


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)

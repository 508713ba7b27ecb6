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


# These are imported on first use, so that `tpu-serve --help` waits for neither JAX nor gRPC.
_LAZY_IMPORTS = {"LLM": "engine.llm", "Client": "client"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_IMPORTS[name]}"), name)

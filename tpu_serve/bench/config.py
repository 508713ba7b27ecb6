"""The settings of the benchmark."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from tpu_serve.validation import Count, Integer, Real


class BenchConfig(BaseModel):
    """The flags of `tpu-serve bench`. Each field's docstring is its --help text."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    num_prompts: Count = 64
    """The number of requests to send. Default: 64."""
    input_len: Count = 128
    """The number of tokens in each prompt. Default: 128."""
    output_len: Count = 64
    """The number of tokens to generate for each request. Default: 64."""
    max_concurrency: Count = 16
    """The maximum number of requests in flight. Default: 16."""
    request_rate: Annotated[Real, Field(gt=0)] | None = None
    """The mean number of requests per second, with Poisson arrivals. Default: as fast as --max-concurrency allows."""
    seed: Integer | None = None
    """The seed of the prompts and arrival times. Default: random, so that no run hits an earlier run's prefix cache."""
    profile: bool = False
    """Make the server record a trace of the run in its --profile-dir. It requires an HTTP URL."""
    api_key: str | None = Field(default=None, repr=False)
    """The server's API key. Default: $TPU_SERVE_API_KEY or $VLLM_API_KEY."""
    ssl_ca_certs: str | None = None
    """A PEM file of the certificate authorities to trust for TLS, instead of the system's."""

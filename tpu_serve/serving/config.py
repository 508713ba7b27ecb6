"""The server's settings. Each is a flag of `tpu-serve serve`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tpu_serve.validation import Count, Integer, Real

Port = Annotated[Integer, Field(ge=0, le=65535)]
Seconds = Annotated[Real, Field(gt=0, le=10**6)]


class ServerConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on. 0.0.0.0 is every interface."""
    port: Port = 8000
    """The port for HTTP. 0 picks a free one."""
    grpc_port: Port = 50051
    """The port for gRPC. 0 picks a free one."""
    served_model_name: list[str] = []
    """The names that requests may give for the model. Unset, MODEL."""
    api_key: list[str] = Field(default=[], repr=False)
    """Require one of these bearer tokens, except for health and metrics. Unset, $TPU_SERVE_API_KEY or $VLLM_API_KEY."""
    ssl_certfile: str | None = None
    """A PEM certificate chain. It turns on TLS for both protocols."""
    ssl_keyfile: str | None = None
    """Its private key, unless the same file holds it."""
    ssl_ca_certs: str | None = None
    """Require client certificates that these authorities signed."""
    allowed_origins: list[str] = []
    """The web origins whose pages may call the server, as a JSON list. A keyless server answers to their names."""
    chat_template: str | None = None
    """A Jinja file, or the template itself, in place of the model's."""
    default_chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template. A request's own win."""
    tool_call_parser: Literal["hermes", "glm45", "qwen3_coder"] | None = None
    """The format in which the model writes tool calls. It turns on tool_choice auto."""
    enable_auto_tool_choice: bool = False
    """As in vLLM, it needs --tool-call-parser."""
    enable_log_requests: bool = False
    """Log a line of counts and times for each request. Text is never logged."""
    profile_dir: Annotated[str, Field(min_length=1)] | None = None
    """A folder for traces. It turns on /start_profile and /stop_profile, which `bench --profile` calls."""
    max_num_queued_reqs: Annotated[Integer, Field(ge=0)] = 2048
    """The most sequences that may be open beyond max_num_seqs. More are turned away."""
    max_request_bytes: Annotated[Count, Field(lt=2**31)] = 16 * 2**20
    """The largest HTTP body or gRPC message."""
    client_timeout: Seconds = 120.0
    """The seconds that a client may take to send headers, or a body, or go without reading."""
    step_timeout: Seconds = 300.0
    """The engine counts as hung when a step takes this many seconds."""
    shutdown_timeout: Annotated[Real, Field(ge=0)] = 90.0
    """After SIGTERM, open calls have this many seconds to finish."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.enable_auto_tool_choice and not self.tool_call_parser:
            raise ValueError("--enable-auto-tool-choice needs --tool-call-parser")
        if self.ssl_certfile is None and (self.ssl_keyfile is not None or self.ssl_ca_certs is not None):
            raise ValueError("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile")
        if not all(key and key.isascii() and key.isprintable() and key == key.strip() for key in self.api_key):
            raise ValueError("an API key must be printable ASCII: not empty, and with no space at either end")
        return self

"""The server's settings. Each one is a flag of `tpu-serve serve`."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tpu_serve.serving.parsers.tool_formats import TOOL_FORMATS
from tpu_serve.validation import Count, Integer, Real

Port = Annotated[Integer, Field(ge=0, le=65535)]
Seconds = Annotated[Real, Field(gt=0, le=10**6)]
if TYPE_CHECKING:
    ToolFormatName = str
else:
    ToolFormatName = Literal[tuple(TOOL_FORMATS)]


class ServerConfig(BaseModel):
    """The settings of the HTTP and gRPC servers. Each field's docstring is the help text of its flag."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on. 0.0.0.0 is every interface."""
    port: Port = 8000
    """The port for HTTP. 0 picks a free one."""
    grpc_port: Port = 50051
    """The port for gRPC. 0 picks a free one."""
    served_model_name: list[str] = []
    """The names that requests may give for the model. The default is MODEL."""
    api_key: list[str] = Field(default=[], repr=False)
    """Require one of these bearer tokens, except for health and metrics. The default is $TPU_SERVE_API_KEY or
    $VLLM_API_KEY."""
    ssl_certfile: str | None = None
    """A PEM certificate chain. It turns on TLS for both protocols."""
    ssl_keyfile: str | None = None
    """The certificate's private key, unless --ssl-certfile contains it."""
    ssl_ca_certs: str | None = None
    """Require client certificates that these authorities signed."""
    allowed_origins: list[str] = []
    """The web origins whose pages may call the server, as a JSON list. A server without an API key also accepts
    their host names in the Host header."""
    chat_template: str | None = None
    """A Jinja file, or the template itself, to use instead of the model's chat template."""
    default_chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template. A request's chat_template_kwargs override them."""
    tool_call_parser: ToolFormatName | None = None
    """The format in which the model writes tool calls. It turns on tool_choice auto."""
    enable_auto_tool_choice: bool = False
    """Accepted as in vLLM, where it also requires --tool-call-parser."""
    enable_log_requests: bool = False
    """Log a line of counts and times for each request. Text is never logged."""
    profile_dir: Annotated[str, Field(min_length=1)] | None = None
    """A folder for traces. It turns on /start_profile and /stop_profile, which `bench --profile` calls."""
    max_num_queued_reqs: Annotated[Integer, Field(ge=0)] = 2048
    """The maximum number of open sequences beyond max_num_seqs. Further requests are refused."""
    max_request_bytes: Annotated[Count, Field(lt=2**31)] = 16 * 2**20
    """The maximum size of an HTTP body or a gRPC message."""
    client_timeout: Seconds = 120.0
    """How many seconds a client may take to send its headers or its body, or may go without reading the reply."""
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

"""The `serve` command."""

import argparse
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from tpu_serve.cli.flags import SEVERAL, add_engine_flags, add_flags, given, json_value
from tpu_serve.cli.signals import exit_on
from tpu_serve.cli.vllm_flags import add_vllm_flags, report_ignored
from tpu_serve.config import EngineConfig, engine_config
from tpu_serve.errors import ConfigError, TpuServeError
from tpu_serve.logs import configure_logging
from tpu_serve.serving.config import ServerConfig
from tpu_serve.validation import reported_as

if TYPE_CHECKING:
    from tpu_serve.engine.engine import Engine
    from tpu_serve.runner.hosts.group import Hosts

KEY_VARIABLES = ("TPU_SERVE_API_KEY", "VLLM_API_KEY")


def serve(arguments: argparse.Namespace) -> int:
    """Serve a model over gRPC and the OpenAI API."""
    exit_on(signal.SIGTERM, 0)  # The server replaces this handler once there can be calls to drain.
    from tpu_serve.serving import lifecycle

    configure_logging()
    report_ignored(arguments)
    model, settings = _model(arguments), given(arguments, ServerConfig)
    settings.setdefault("api_key", keys_from_environment())
    if "chat_template" in settings:
        settings["chat_template"] = _read_template(settings["chat_template"])
    with reported_as(ConfigError):
        config = ServerConfig(**settings)
    # The default seed is random here, because replicas with the same seed would sample the same tokens.
    engine_settings = engine_config({"seed": None} | given(arguments, EngineConfig))
    if engine_settings.process_id:
        return _follow(model, engine_settings)

    service = lifecycle.serve(model, config, lambda: _make_engine(model, engine_settings))
    if isinstance(service.failure, TpuServeError):
        raise service.failure
    status = 1 if service.failure else 0
    if not service.engine_thread.stop(timeout=1):
        # A normal interpreter shutdown would crash or hang while a thread is still inside XLA.
        sys.stderr.flush()
        os._exit(status)
    return status


def keys_from_environment() -> list[str]:
    """Returns the API key from the first of the variables that is set, as a list of at most one."""
    return [os.environ[name] for name in KEY_VARIABLES if os.environ.get(name)][:1]


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="A name on the Hugging Face hub, or a folder.")
    parser.add_argument("--model", dest="model_flag", metavar="MODEL", help="The same as MODEL, given as a flag.")
    readers = {"served_model_name": SEVERAL, "api_key": SEVERAL, "allowed_origins": json_value()}
    add_flags(parser, "server", ServerConfig, readers=readers)
    add_engine_flags(parser)
    parser.add_argument(
        "--disable-log-requests",
        dest="enable_log_requests",
        action="store_false",
        default=False,
        help="Do not log requests. This is the default.",
    )
    add_vllm_flags(parser)


def _follow(model: str, config: EngineConfig) -> int:
    """Runs a follower host, which opens no port.

    The leader's open calls depend on the follower, so a signal only asks the leader to drain.
    """
    from tpu_serve.engine.startup import follow

    def on_ready(hosts: "Hosts") -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: hosts.request_shutdown())

    follow(model, config, on_ready)
    return 0


def _make_engine(model: str, config: EngineConfig) -> "Engine":
    from tpu_serve.engine.engine import Engine  # Importing JAX takes seconds, so the ports are opened first.

    return Engine(model, config)


def _model(arguments: argparse.Namespace) -> str:
    names = {arguments.model, arguments.model_flag} - {None}
    if len(names) != 1:
        raise ConfigError("MODEL and --model differ" if names else "give the model first: tpu-serve serve MODEL")
    return names.pop()


def _read_template(path_or_text: str) -> str:
    from tpu_serve.engine.text.tokenizer import check_template

    template = path_or_text
    if "{{" not in template and "{%" not in template:
        try:
            template = Path(path_or_text).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"--chat-template is neither a Jinja template nor a UTF-8 file: {error}") from None
    check_template(template)
    return template

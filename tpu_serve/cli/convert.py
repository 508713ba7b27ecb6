"""The `convert` command."""

import argparse
import logging
import os
import signal
from pathlib import Path

from tpu_serve.cli.flags import add_flags, given
from tpu_serve.cli.signals import INTERRUPTED, exit_on, unwind_on_signals
from tpu_serve.config import EngineConfig
from tpu_serve.errors import ConfigError
from tpu_serve.validation import reported_as

# The fields of EngineConfig that are flags of this command.
ENGINE_FIELDS = {"quantization", "revision", "download_dir", "use_tqdm_on_load"}


def convert(arguments: argparse.Namespace) -> int:
    """Convert a model to an Orbax checkpoint that loads on any mesh and chip, optionally quantizing it."""
    os.environ["JAX_PLATFORMS"] = "cpu"  # it needs no accelerator, and must not take one from a server
    exit_on(signal.SIGTERM, INTERRUPTED)
    from tpu_serve.checkpoint import conversion

    if "://" in arguments.out:
        raise ConfigError("OUT must be a local folder; convert into one, and copy it to the bucket")
    with reported_as(ConfigError):
        config = EngineConfig(**given(arguments, EngineConfig))
    # Each of Orbax's threads would log the same failure.
    for library in ("absl", "asyncio", "concurrent.futures"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    unwind_on_signals()  # so that the unfinished folder is removed
    conversion.convert(arguments.model, Path(arguments.out), config, arguments.overwrite)
    return 0


def add_convert_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A name on the Hugging Face hub, or a folder.")
    parser.add_argument("out", metavar="OUT", help="The folder to create.")
    parser.add_argument("--overwrite", action="store_true", help="Replace OUT, if it is a converted checkpoint.")
    add_flags(parser, "settings", EngineConfig, omit=EngineConfig.model_fields.keys() - ENGINE_FIELDS)

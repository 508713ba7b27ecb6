"""Parses the command line. A user's mistake ends with one short message and status 2."""

import argparse
import os
import sys
from typing import NoReturn

from tpu_serve.cli import text
from tpu_serve.cli.flags import add_flags, with_dashes
from tpu_serve.config import EngineConfig
from tpu_serve.errors import TpuServeError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tpu-serve", description="Runs quantized mixture-of-experts language models with JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, add_arguments in text.COMMANDS:
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__, allow_abbrev=False)
        command.add_argument("model", metavar="MODEL", help="A name on the Hugging Face hub, or a folder.")
        command.set_defaults(run=run)
        add_arguments(command)
        add_flags(command, "engine", EngineConfig)
    return parser


def main() -> int:
    arguments = build_parser().parse_args(with_dashes(sys.argv[1:]))
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would lament the absence of torch
    try:
        arguments.run(arguments)
    except TpuServeError as error:
        print(f"tpu-serve: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has seen enough, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0

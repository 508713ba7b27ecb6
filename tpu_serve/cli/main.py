"""The entry point of `tpu-serve`. A user's mistake ends it with one short message and exit status 2."""

import argparse
import os
import signal
import sys
from typing import NoReturn

from tpu_serve.cli import bench, convert, generate_and_chat, plan, serve
from tpu_serve.cli.flags import normalize_flags
from tpu_serve.cli.signals import INTERRUPTED, exit_on
from tpu_serve.errors import HostError, TpuServeError

# Each command's function, whose name and docstring appear in --help, and the function that adds its flags.
COMMANDS = [
    (serve.serve, serve.add_serve_flags),
    (generate_and_chat.generate, generate_and_chat.add_generate_flags),
    (generate_and_chat.chat, generate_and_chat.add_chat_flags),
    (plan.plan, plan.add_plan_flags),
    (convert.convert, convert.add_convert_flags),
    (bench.bench, bench.add_bench_flags),
]


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tpu-serve", description="Serves quantized mixture-of-experts language models with JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for run, add_arguments in COMMANDS:
        command = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__, allow_abbrev=False)
        command.set_defaults(run=run)
        add_arguments(command)
    return parser


def parse(argv: list[str]) -> argparse.Namespace:
    """Parses the command line. The result's `run` is the function of the chosen command."""
    parser = build_parser()
    arguments, unknown = parser.parse_known_args(list(normalize_flags(argv)))
    # An error names only the unknown flags and never their values, since a value may be an API key.
    if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
        parser.error(f"there is no flag {', '.join(flags)}")
    if unknown:
        parser.error(f"{len(unknown)} word(s) belong to no flag; quote a value that has spaces")
    return arguments


def main() -> int:
    exit_on(signal.SIGINT, INTERRUPTED)
    arguments = parse(sys.argv[1:])
    # Otherwise transformers would warn that torch is not installed.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        return arguments.run(arguments)
    except TpuServeError as error:
        print(f"tpu-serve: error: {error}", file=sys.stderr)
        return 1 if isinstance(error, HostError) else 2
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # the reader closed the pipe, as `| head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141

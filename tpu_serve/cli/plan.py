"""The `plan` command."""

import argparse
import json
import os

from tpu_serve.cli.flags import add_engine_flags, given
from tpu_serve.config import EngineConfig, engine_config
from tpu_serve.errors import ConfigError


def plan(arguments: argparse.Namespace) -> int:
    """Report whether a model fits some hardware and how it would run, without the weights or the hardware."""
    config = engine_config(given(arguments, EngineConfig))
    if arguments.target is not None:
        os.environ["JAX_PLATFORMS"] = "cpu"  # planning for a target must not take an accelerator from a server
    from tpu_serve.planning.dry_run import dry_run

    report = dry_run(arguments.model, config, arguments.target, arguments.compile)
    print(json.dumps(report.to_dict()) if arguments.json else report, flush=True)
    if not report.fits:
        raise ConfigError(f"the model does not fit {report.target}: {report.problem}")
    return 0


def add_plan_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="A name on the Hugging Face hub, or a folder with a config.json."
    )
    parser.add_argument(
        "--target",
        metavar="NAME",
        help="The hardware to plan for, such as v6e:2x2, v6e-4 or h100:4. Default: this host's devices.",
    )
    parser.add_argument(
        "--compile", action="store_true", help="Compile every program, and report the compiler's own figures."
    )
    parser.add_argument("--json", action="store_true", help="Print the report as JSON.")
    add_engine_flags(parser)

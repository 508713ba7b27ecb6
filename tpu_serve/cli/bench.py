"""The `bench` command."""

import argparse
import asyncio
import json
import sys
from typing import Any

from tpu_serve.bench.config import BenchConfig
from tpu_serve.cli.flags import add_flags, given
from tpu_serve.cli.serve import keys_from_environment
from tpu_serve.errors import ConfigError
from tpu_serve.validation import reported_as


def bench(arguments: argparse.Namespace) -> int:
    """Benchmark a running server, and report its throughput and latencies."""
    from tpu_serve.bench import load

    settings = given(arguments, BenchConfig)
    settings.setdefault("api_key", next(iter(keys_from_environment()), None))
    with reported_as(ConfigError):
        config = BenchConfig(**settings)
    report = asyncio.run(load.run(arguments.url, config))
    failures = report["failures"]
    print(json.dumps(report) if arguments.json else _table(report))
    for message, count in failures.items():
        print(f"{count} request(s) failed: {message}", file=sys.stderr)
    return 1 if failures else 0


def add_bench_flags(parser: argparse.ArgumentParser) -> None:
    url_help = "The server's URL: http://, grpc:// or, with TLS, https:// or grpcs://. Default: %(default)s."
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000", metavar="URL", help=url_help)
    parser.add_argument("--json", action="store_true", help="Print the report as JSON.")
    add_flags(parser, "load", BenchConfig)


def _table(report: dict[str, Any]) -> str:
    def row(name: str, value: Any) -> str:
        if isinstance(value, dict):
            return f"{name:26}" + "".join(f"{percentile:>6}{latency:9.1f}" for percentile, latency in value.items())
        return f"{name:26}{value:15.{0 if isinstance(value, int) else 2}f}"

    return "\n".join(row(name.replace("_", " "), value) for name, value in report.items() if name != "failures")

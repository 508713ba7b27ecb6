"""Compares CPU speed with llama.cpp and transformers in one run: `python benchmarks/cpu.py`.

Each engine runs in its own process, with the same prompts of English prose and every core that this process may use.
Engines whose weights have the same bit width take turns, and each one's best round counts. Ratios are relative to
llama.cpp at that width. The first run builds llama.cpp and converts the model, which takes several minutes.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
from contextlib import ExitStack
from importlib.metadata import version
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import platformdirs
from cpu_setup import LLAMA_CPP_PYTHON, LlamaCpp, w4a16
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

GROUPS_BY_BIT_WIDTH = (  # the first of each group is its baseline
    ("llama.cpp:Q8_0", "tpu-serve:int8", "tpu-serve:fp8"),
    ("llama.cpp:BF16", "tpu-serve:bf16", "transformers:bf16"),
    ("llama.cpp:Q4_0", "tpu-serve:int4"),
)
CONTENDERS = [name for group in GROUPS_BY_BIT_WIDTH for name in group]


class Workload(NamedTuple):
    """`streams` prompts of `prompt` tokens each. With one step, prefill is timed; with more `steps`, decode is."""

    streams: int
    prompt: int
    steps: int

    @property
    def tokens(self) -> int:
        return self.streams * (self.prompt if self.steps == 1 else self.steps)


WORKLOADS = {
    "decode": Workload(1, 33, 64),
    "prefill": Workload(1, 256, 1),
    "decode-16": Workload(16, 33, 16),
    "decode-at-4000": Workload(1, 4001, 32),
}


def start(name: str, model: Path, arguments: argparse.Namespace) -> subprocess.Popen[str]:
    """Starts the worker process of a contender, such as "tpu-serve:int8", converting the model first if necessary."""
    engine, weights = name.split(":")
    python, environment, stem = sys.executable, None, Path(arguments.model).name
    if engine == "llama.cpp":
        llama = LlamaCpp(arguments.folder)
        python, environment, model = llama.python, llama.environment, llama.gguf(model, stem, weights)
    elif weights == "int4":
        model = w4a16(model, arguments.folder / f"{stem}-W4A16")
    command = [python, Path(__file__).with_name("cpu_worker.py"), engine, weights, model, str(threads())]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def read_reply(name: str, worker: subprocess.Popen[str]) -> str:
    return worker.stdout.readline() or sys.exit(f"{name} ended with status {worker.wait()}.")


def measure_group(names: list[str], model: Path, arguments: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """Runs the contenders in turns on each workload, and returns their results by contender and workload."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    prose = tokenizer.encode(" ".join((topics["execmodel"] + topics["types"]).split())).ids
    results: dict[str, dict[str, Any]] = {name: {} for name in names}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(start(name, model, arguments)) for name in names}
        for name, worker in workers.items():
            read_reply(name, worker)
        for title in arguments.workloads:
            workload = WORKLOADS[title]
            for turn, (name, worker) in product(range(arguments.rounds), workers.items()):
                text = prose[1 + turn :] if workload.steps == 1 else prose  # so that no prefill is cached
                prompts = [text[200 * stream :][: workload.prompt] for stream in range(workload.streams)]
                print(json.dumps([prompts, workload.steps]), file=worker.stdin, flush=True)
                seconds, tokens = json.loads(read_reply(name, worker))
                result = results[name].setdefault(title, {"rounds": [], "text": tokenizer.decode(tokens)})
                result["rounds"].append(workload.tokens / seconds)
                result["tokens_per_second"] = max(result["rounds"])
    return results


def threads() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()


def processor() -> str:
    description = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    return next(iter(re.findall(r"model name\s*: (.*)", description)), platform.machine())


def show(results: dict[str, dict[str, Any]], workloads: list[str]) -> None:
    print(f"{'tokens/s (x llama.cpp)':24}" + "".join(f"{title:>18}" for title in workloads))
    for name, by_workload in results.items():
        ratios = [f" ({cell['ratio']:.2f})" if "ratio" in cell else "" for cell in by_workload.values()]
        cells = (
            f"{cell['tokens_per_second']:11.1f}{ratio:7}"
            for cell, ratio in zip(by_workload.values(), ratios, strict=True)
        )
        print(f"{name:24}" + "".join(cells))
    for name, by_workload in results.items():
        print(f"{name:24}{by_workload[workloads[0]]['text'][:90]!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a hub name or a folder")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    cache = platformdirs.user_cache_path("tpu-serve-benchmarks")
    parser.add_argument("--folder", type=Path, default=cache, help="where to keep llama.cpp and converted models")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to this file")
    arguments = parser.parse_args()
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
    model = Path(arguments.model)
    if not model.is_dir():
        model = Path(snapshot_download(arguments.model, allow_patterns=["*.json", "*.txt", "*.safetensors"]))

    results: dict[str, dict[str, Any]] = {}
    for group in GROUPS_BY_BIT_WIDTH:
        group_results = measure_group([name for name in group if name in arguments.contenders], model, arguments)
        for title, baseline in group_results.get(group[0], {}).items():
            for cells in group_results.values():
                cells[title]["ratio"] = cells[title]["tokens_per_second"] / baseline["tokens_per_second"]
        results |= group_results
    show(results, arguments.workloads)
    if arguments.json:
        versions = {name: version(name) for name in ("jax", "torch", "transformers")}
        setting = {"model": arguments.model, "processor": processor(), "threads": threads()}
        setting["versions"] = versions | {"llama-cpp-python": LLAMA_CPP_PYTHON}
        setting["workloads"] = {title: WORKLOADS[title]._asdict() for title in arguments.workloads}
        arguments.json.write_text(json.dumps(setting | {"results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()

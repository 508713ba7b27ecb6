"""Checks and measures a machine with an 80 GB NVIDIA GPU, in 8 minutes at most: `python benchmarks/gpu.py`.

It needs no network. Its parts run in turn, each in a process of its own and against a deadline:
1. Each kernel meets its reference, in every format.
2. A small model meets transformers.
3. Qwen3-30B-A3B decodes with random weights. Two lengths of completion are timed; the difference is decoding alone.
4. transformers decodes the same architecture in bfloat16, the only one of the types that it can make at random.
   Its faster way to multiply the experts counts.
The status is 1 if a check fails or a part does not end. A missed target is only reported.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from full_size import AWQ, BLOCK_FP8, FP8, INT8, QWEN3_30B, plan_for, write_config

from tpu_serve import LLM, SamplingParams
from tpu_serve.config import engine_config
from tpu_serve.devices.cards import CARDS
from tpu_serve.devices.hardware import find_hardware
from tpu_serve.planning.roofline import decode_bound
from tpu_serve.runner.head import compile_sample
from tpu_serve.runner.plan import Plan
from tpu_serve.runner.self_check import checks_of, run_checks
from tpu_serve.runner.step import compile_step

DEADLINES = {"kernels": 110, "small model": 180, "tpu-serve": 410, "transformers": 470}  # in seconds from the start
TIMED = {"bfloat16": None, "FP8": FP8, "INT8": INT8}
CHECKED = [*((kind, {}) for kind in (*TIMED.values(), BLOCK_FP8, AWQ)), (AWQ | {"group_size": 32}, {})]
CHECKED += [(BLOCK_FP8, {"quantize_activations": True}), (INT8, {"quantize_activations": False})]
PROMPT, SHORT, LONG = 64, 64, 128  # in the short run too, every prompt is read before any stream ends
CONTEXT = PROMPT + (SHORT + LONG) // 2
TARGET_STREAMS, OF_ROOFLINE, OF_PEER, PEER_STEPS = 32, 0.7, 5, 12
REHEARSED = {"vocab_size": 512, "hidden_size": 256, "num_hidden_layers": 2, "num_experts": 16}


class Run:
    """One part. It adds each result to a file at once, so that a part that is cut short loses none."""

    def __init__(self, folder: Path, rehearse: bool) -> None:
        self.folder, self.rehearse = folder, rehearse
        self.model = QWEN3_30B | (REHEARSED if rehearse else {})
        self.streams = (1, TARGET_STREAMS) if rehearse else (1, TARGET_STREAMS, 256)
        self.settings = {"max_model_len": 256, "max_num_seqs": self.streams[-1], "max_num_batched_tokens": 512}

    def record(self, **result: Any) -> None:
        with (self.folder / "results").open("a") as file:
            print(json.dumps(result), file=file)

    def plan(self, kind: Any, **settings: Any) -> Plan:
        hardware = find_hardware(engine_config({}))
        if self.rehearse:
            hardware = replace(hardware, card=CARDS["h100"])
        elif not hardware.card:
            sys.exit("JAX sees no NVIDIA GPU. --rehearse tries this program on a CPU.")
        return plan_for(self.folder, self.model, kind, hardware, self.settings | settings)

    def kernels(self) -> None:
        plans = [self.plan(kind, **settings) for kind, settings in CHECKED]
        every = list({check.name: check for plan in plans for check in checks_of(plan)}.values())
        run_checks(every, plans[0].hardware.devices[0])
        print(f"{plans[0].backend} match their references in {len(every)} checks.", flush=True)

    def small_model(self) -> None:
        import tiny

        model = tiny.write(self.folder / "small")
        for dtype, measure, allowed in [("float32", np.max, 1e-4), ("bfloat16", np.median, 0.03)]:
            with model.llm(dtype=dtype, kv_cache_memory_bytes=2**22) as llm:  # which tries the other allocator
                error = measure(tiny.errors(model, llm))
            print(f"A small model in {dtype} is off transformers by {error:.2g}; {allowed} is allowed.", flush=True)
            if not error < allowed:
                sys.exit(1)

    def ours(self) -> None:
        plans = {name: self.plan(kind) for name, kind in TIMED.items()}
        steps = [partial(compile_step, p, p.stages[0], size) for p in plans.values() for size in p.limits.buckets]
        samplers = [partial(compile_sample, p, size) for p in plans.values() for size in p.limits.sample_buckets]
        compile_at_once([] if self.rehearse else steps + samplers)
        for name, kind in TIMED.items():
            folder, plan = write_config(self.folder, self.model, kind), plans[name]
            options = {"load_format": "dummy", "skip_tokenizer_init": True, "enable_prefix_caching": False}
            with LLM(folder, **self.settings, **options) as llm:
                for streams in self.streams:
                    seconds = partial(self._seconds, llm, streams)
                    seconds(SHORT)  # loads the programs
                    short, long = seconds(SHORT), seconds(LONG)
                    card = plan.backend.card
                    bound = card.hbm_gb_per_second and decode_bound(plan, card, streams, CONTEXT).tokens_per_second
                    self.record(
                        name=name, streams=streams, speed=streams * (LONG - SHORT) / (long - short), bound=bound
                    )

    def _seconds(self, llm: LLM, streams: int, tokens: int) -> float:
        prompts = np.random.default_rng(0).integers(self.model["vocab_size"], size=(streams, PROMPT)).tolist()
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        start = time.perf_counter()
        llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return time.perf_counter() - start

    def peer(self) -> None:
        import torch
        import transformers

        if not (self.rehearse or torch.cuda.is_available()):
            sys.exit(f"torch {torch.__version__} cannot use the GPU; install a build for CUDA.")
        device, config = "cpu" if self.rehearse else "cuda", transformers.Qwen3MoeConfig(**self.model)
        with torch.device(device):
            network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

        @torch.inference_mode()
        def step_seconds(streams: int, experts: str) -> float:
            tokens = torch.randint(config.vocab_size, (streams, CONTEXT), device=device)
            cache, times = transformers.DynamicCache(config=config), []
            for step in range(PEER_STEPS):
                if step < 2:  # the prompt is too large for batched_mm
                    network.set_experts_implementation(experts if step else "grouped_mm")
                output = network(tokens, None, None, cache, logits_to_keep=1)  # the cache's keyword varies by release
                tokens = output.logits.argmax(-1)
                tokens[0].item()  # waits for the step
                times.append(time.perf_counter())
            assert cache.get_seq_length() == CONTEXT + PEER_STEPS - 1
            return statistics.median(end - start for start, end in pairwise(times))

        for streams in self.streams:
            # batched_mm copies an expert for each token, which at more streams no longer fits.
            ways = ["grouped_mm", "batched_mm"] if streams <= TARGET_STREAMS else ["grouped_mm"]
            step = min(step_seconds(streams, way) for way in ways * 2)  # the first round plans attention's kernels
            self.record(name="transformers", streams=streams, speed=streams / step)


def compile_at_once(compilers: list[Any]) -> None:
    """Into the cache, on all cores. Whoever needs a program then finds it there."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(lambda compiler: compiler(), compilers))


def report(results: list[dict[str, Any]]) -> None:
    peer = {row["streams"]: row["speed"] for row in results if row["name"] == "transformers"}
    print(f"\n{'':14}{'streams':>8}{'tokens/s':>10}{'of roofline':>13}{'x transformers':>16}")
    if any(row.get("bound") == 0 for row in results):
        print("This card is not in tpu_serve/devices/cards.py, so it has no roofline, and that target is not judged.")
    for row in results:
        share = row["speed"] / row["bound"] if row.get("bound") else np.nan
        ratio, missed = row["speed"] / peer.get(row["streams"], np.nan), []
        if row["name"] in TIMED:
            missed += [f"{OF_ROOFLINE:.0%} of the roofline"] * (
                row["streams"] == TARGET_STREAMS and share < OF_ROOFLINE
            )
            missed += [f"{OF_PEER} x transformers"] * (ratio < OF_PEER)
        line = f"{row['name']:14}{row['streams']:8}{row['speed']:10.0f}{share:13.0%}{ratio:16.1f}"
        print(
            line.replace("nan%", "   -").replace("nan", "  -") + (f"  misses {' and '.join(missed)}" if missed else "")
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, with a toy model; the figures mean nothing")
    parser.add_argument("--part", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.part:
        run = Run(Path(arguments.part[1]), arguments.rehearse)
        dict(zip(DEADLINES, [run.kernels, run.small_model, run.ours, run.peer], strict=True))[arguments.part[0]]()
        return 0

    start, failed, parts = time.monotonic(), [], dict(DEADLINES)
    if not find_spec("torch"):
        failed.append("without torch, nothing is compared with transformers")
        print(f"Note that {failed[0]}.", flush=True)
        del parts["small model"], parts["transformers"]
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {
            "HF_HUB_OFFLINE": "1",
            "TPU_SKIP_MDS_QUERY": "1",
            "JAX_COMPILATION_CACHE_DIR": f"{folder}/programs",
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0",  # or a kernel's key in the cache would depend on who called it
            **({"JAX_PLATFORMS": "cpu"} if arguments.rehearse else {}),
        }
        (results := Path(folder, "results")).touch()
        for part, deadline in parts.items():
            command = [sys.executable, __file__, *sys.argv[1:], "--part", part, folder]
            left = None if arguments.rehearse else start + deadline - time.monotonic()
            try:
                if subprocess.run(command, env=variables, timeout=left, check=False).returncode:
                    failed.append(f"{part} failed")
                    if part == "kernels":
                        break
            except subprocess.TimeoutExpired:
                failed.append(f"{part} was cut short")
        if rows := list(map(json.loads, results.read_text().splitlines())):
            report(rows)
    print(f"\nEnded after {time.monotonic() - start:.0f} s. {'; '.join(failed)}".rstrip())
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())

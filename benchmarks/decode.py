"""Decoding speed on the CPU beside transformers, in one run: `python benchmarks/decode.py`.

Each contender runs in a process of its own, one after the other. A round times a greedy completion of one token and
one of `--tokens` more; the difference is the decoding alone. The best round counts, for each contender alike.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable

import psutil

PROMPT = "The tide rises twice a day, and the reason for this is that"
CONTENDERS = ("tpu-serve int8", "transformers float32", "transformers bfloat16")


def load_tpu_serve(model: str, quantization: str) -> Callable[[int], object]:
    from tpu_serve import LLM, SamplingParams

    llm = LLM(model, quantization=quantization, enable_prefix_caching=False, use_tqdm_on_load=False)
    return lambda n: llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=n, ignore_eos=True), use_tqdm=False)


def load_transformers(model: str, dtype: str) -> Callable[[int], object]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    inputs = AutoTokenizer.from_pretrained(model)(PROMPT, return_tensors="pt")
    return lambda n: network.generate(**inputs, do_sample=False, min_new_tokens=n, max_new_tokens=n)


def measure(contender: str, model: str, tokens: int, rounds: int) -> dict[str, float]:
    engine, variant = contender.split()
    generate = {"tpu-serve": load_tpu_serve, "transformers": load_transformers}[engine](model, variant)

    def seconds(count: int) -> float:
        start = time.perf_counter()
        generate(count)
        return time.perf_counter() - start

    seconds(2)  # compiles
    short, long = zip(*((seconds(1), seconds(1 + tokens)) for _ in range(rounds)), strict=True)
    return {"speed": tokens / (min(long) - min(short)), "memory": psutil.Process().memory_info().rss / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", help="measure one contender, such as 'tpu-serve fp8', and print JSON")
    arguments = parser.parse_args()
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
    if arguments.only:
        print(json.dumps(measure(arguments.only, arguments.model, arguments.tokens, arguments.rounds)))
        return
    commands = {name: [sys.executable, __file__, *sys.argv[1:], "--only", name] for name in CONTENDERS}
    results = {name: json.loads(subprocess.check_output(command)) for name, command in commands.items()}
    peer = max(results[name]["speed"] for name in CONTENDERS[1:])
    print(f"{'':24}{'tokens/s':>10}{'x best peer':>14}{'resident GB':>14}")
    for name, result in results.items():
        print(f"{name:24}{result['speed']:10.1f}{result['speed'] / peer:14.2f}{result['memory']:14.2f}")


if __name__ == "__main__":
    main()

"""Measures the overhead of serving, by comparing `tpu-serve bench` over each protocol with `LLM.generate`.

Run it as `python benchmarks/serving.py`. All three complete the same prompts with the same settings, taking turns in
each round, and the server streams. Each is scored by its best round. The server, the load generator and `LLM` share
this machine's cores.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from tpu_serve import LLM, SamplingParams
from tpu_serve.bench.config import BenchConfig
from tpu_serve.bench.load import WORDS, make_prompts

COMMAND = Path(sys.executable).with_name("tpu-serve")


def flags(values: dict[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items()]


def offline(llm: LLM, load: BenchConfig) -> dict[str, float]:
    prompts = make_prompts(llm.get_tokenizer().encode(WORDS, add_special_tokens=False), load)
    params = SamplingParams(temperature=0, max_tokens=load.output_len, ignore_eos=True)
    start = time.perf_counter()
    llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    return {"output_tokens_per_second": load.num_prompts * load.output_len / (time.perf_counter() - start)}


def served(url: str, load: BenchConfig) -> dict[str, float]:
    return json.loads(
        subprocess.check_output([COMMAND, "bench", url, "--json", *flags(load.model_dump(exclude_unset=True))])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
    streams = arguments.streams
    load = BenchConfig(num_prompts=2 * streams, max_concurrency=streams, input_len=32, output_len=96, seed=0)
    settings = {"quantization": "int8", "max_num_seqs": streams}

    words = [COMMAND, "serve", arguments.model, "--port=0", "--grpc-port=0", "--no-enable-prefix-caching"]
    with subprocess.Popen([*words, *flags(settings)], stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not log.endswith("Ready.\n"):
                log += server.stderr.readline() or sys.exit(log)
            url, target = re.search(r"Listening on (\S+) and, for gRPC, on (\S+)\.\n", log).groups()
            llm = LLM(arguments.model, enable_prefix_caching=False, use_tqdm_on_load=False, **settings)
            offline(llm, load)  # This first run compiles.
            contenders = {
                "LLM.generate": partial(offline, llm),
                "HTTP": partial(served, url),
                "gRPC": partial(served, f"grpc://{target}"),
            }
            rounds = [{name: run(load) for name, run in contenders.items()} for _ in range(arguments.rounds)]
        finally:
            server.terminate()

    speeds = {name: [each[name]["output_tokens_per_second"] for each in rounds] for name in contenders}
    print(f"{'':14}{'tokens/s':>10}{'ratio':>8}   all rounds")
    for name, samples in speeds.items():
        print(
            f"{name:14}{max(samples):10.1f}{max(samples) / max(speeds['LLM.generate']):8.2f}  ",
            *(f"{s:.1f}" for s in samples),
        )


if __name__ == "__main__":
    main()

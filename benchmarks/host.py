"""The host's work for a decode step, with the device's stubbed out: `python benchmarks/host.py`.

It covers scheduling, packing the batch, handing it to JAX, reading the tokens, detokenizing, and taking each request's
output, as a server's engine thread does. The blocks have a TPU's size, and the context is 40,960 tokens. Each round
reports its median step, and the best of five rounds counts.
"""

import argparse
import gc
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import jax.numpy as jnp
import numpy as np
import tiny

from tpu_serve import SamplingParams
from tpu_serve.config import EngineConfig
from tpu_serve.engine.engine import Engine
from tpu_serve.engine.request import Generation
from tpu_serve.runner.logprobs import Logprobs
from tpu_serve.runner.worker import StepOutput
from tpu_serve.serving.engine_thread import tune_gc
from tpu_serve.sharding.mesh import replicate

PROMPT, STEPS, CONTEXT, BLOCK_SIZE = 1024, 200, 40960, 128


def engine_without_a_device(folder: Path, streams: int) -> Engine:
    sizes = {"max_num_seqs": streams, "max_num_batched_tokens": max(8 * streams, 2048), "block_size": BLOCK_SIZE}
    cache_bytes = streams * 8 * PROMPT * 128  # a token takes 128 bytes, and the first streams run on while others start
    config = EngineConfig(async_scheduling=True, kv_cache_memory_bytes=cache_bytes, use_tqdm_on_load=False, **sizes)
    engine = Engine(str(folder), config)
    letters = np.random.default_rng(0).integers(64, 90, streams, np.int32)
    output = StepOutput(jnp.array(letters), Logprobs.zeros(streams), None, None)
    stage: Any = engine.runner.worker.stages[0]
    stage.step = lambda _bucket, packed, _hidden: replicate(packed, stage.plan.mesh)
    stage.update_block_table = lambda _spec, entries: replicate(entries, stage.plan.mesh)
    stage.run_head = lambda *_: output
    return engine


def milliseconds(folder: Path, streams: int) -> float:
    engine, params = engine_without_a_device(folder, streams), SamplingParams(max_tokens=CONTEXT - PROMPT)
    thresholds = gc.get_threshold()
    tune_gc(streams)
    for prompt in np.random.default_rng(0).integers(256, size=(streams, PROMPT)).tolist():
        engine.add(Generation(engine.intake.request({"prompt_token_ids": prompt}, params)))
    times: list[float] = []
    while len(times) < STEPS:
        start = time.perf_counter()
        outputs = [generation.take_output() for generation in engine.step()]
        if len(outputs) == streams and not engine.scheduler.waiting:
            times.append(time.perf_counter() - start)
    gc.set_threshold(*thresholds)
    gc.unfreeze()
    return 1000 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[32, 256, 2560])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        small = {"num_hidden_layers": 1, "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": CONTEXT}
        tiny.write(Path(folder), **small)
        rounds = [[milliseconds(Path(folder), streams) for streams in arguments.streams] for _ in range(5)]
    print(f"{'streams':>8}{'ms a step':>12}{'us a stream':>14}")
    for streams, result in zip(arguments.streams, np.min(rounds, axis=0), strict=True):
        print(f"{streams:8}{result:12.2f}{1000 * result / streams:14.1f}")


if __name__ == "__main__":
    main()

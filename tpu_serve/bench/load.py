"""Sends the benchmark's requests, and times the chunks of their responses."""

import asyncio
import itertools
import random
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from tpu_serve.bench.clients import BenchClient, CallFailed, connect
from tpu_serve.bench.config import BenchConfig

# Prompts are random sequences of this text's tokens. The server tokenizes it, so the ids are valid for any model.
WORDS = """The harbour dries out twice a day, and at low water the boats lie on their sides in the mud. Six hours later
there are 4 metres over the same ground. def height(hours): return sum(a * cos(w * hours - p) for a, w, p in terms)
Why does the wind from the sea raise it? People in the lowest street carry their furniture upstairs, again and again."""
PERCENTILES = (50, 90, 99)


def make_prompts(vocabulary: Sequence[int], config: BenchConfig) -> list[list[int]]:
    """Returns random prompts made of the token ids in `vocabulary`."""
    rng = random.Random(config.seed)
    return [rng.choices(vocabulary, k=config.input_len) for _ in range(config.num_prompts)]


async def run(url: str, config: BenchConfig) -> dict[str, Any]:
    """Runs the benchmark against the server at `url`, and returns the report."""
    concurrency, rng = asyncio.Semaphore(config.max_concurrency), random.Random(config.seed)
    # For each completed request: the time when it was sent, and then the time when each chunk arrived.
    timelines: list[list[float]] = []
    failures: Counter[str] = Counter()

    async def send(client: BenchClient, prompt: list[int], delay: float) -> None:
        await asyncio.sleep(delay)
        async with concurrency:
            times, tokens = [time.perf_counter()], 0
            try:
                async for tokens in client.complete(prompt, config.output_len):  # noqa: B007
                    times.append(time.perf_counter())
                if tokens != config.output_len:
                    raise CallFailed(f"a completion ended after {tokens} of {config.output_len} tokens")
                timelines.append(times)
            except CallFailed as error:
                failures[str(error)] += 1

    async with connect(url, config.api_key, config.ssl_ca_certs) as client:
        prompts = make_prompts(await client.tokenize(WORDS), config)
        gaps = (rng.expovariate(config.request_rate) if config.request_rate else 0 for _ in prompts[1:])
        async with client.profiling() if config.profile else nullcontext():
            start = time.perf_counter()
            await asyncio.gather(*map(send, itertools.repeat(client), prompts, itertools.accumulate(gaps, initial=0)))
            seconds = time.perf_counter() - start
    return {
        "completed": len(timelines),
        "failures": dict(failures),
        "seconds": seconds,
        "requests_per_second": len(timelines) / seconds,
        "output_tokens_per_second": len(timelines) * config.output_len / seconds,
        "total_tokens_per_second": len(timelines) * (config.input_len + config.output_len) / seconds,
        "time_to_first_token_ms": _percentiles([times[1] - times[0] for times in timelines]),
        "inter_token_latency_ms": _percentiles([gap for times in timelines for gap in np.diff(times[1:])]),
        "request_latency_ms": _percentiles([times[-1] - times[0] for times in timelines]),
    }


def _percentiles(seconds: Sequence[float]) -> dict[str, float]:
    """Returns the percentiles in milliseconds, or nothing if there are no measurements."""
    return {f"p{percentile}": 1000 * float(np.percentile(seconds, percentile)) for percentile in PERCENTILES if seconds}

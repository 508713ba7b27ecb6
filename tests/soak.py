"""Soak-tests a server that it starts on loopback with a tiny model: `python tests/soak.py [--requests 10000]`.

Each round is mixed traffic on both protocols, then a burst of ten times the queue's limit. A canary client with
known answers runs throughout. Then each heavy client runs against a second server beside a stream, and the stream's
longest gap is reported. The exit status is 1 if an answer is wrong or missing, a KV cache block leaks, a program is
compiled after warm-up, or memory grows.
"""

import argparse
import asyncio
import json
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import aclosing
from functools import cache
from pathlib import Path

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

import aiohttp
import grpc
import heavy_clients
import psutil
import tiny
from servers import PATIENCE, Server, vllm_request, wait_for
from smg_grpc_proto.generated.vllm_engine_pb2 import GetServerInfoRequest
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from tpu_serve.v1.inference_pb2 import GenerateRequest
from tpu_serve.v1.inference_pb2_grpc import InferenceStub

SEQUENCES, QUEUED, CLIENTS, ROUND = 8, 24, 16, 1000
POOL_TOKENS = 640  # so few that sequences are preempted
KINDS = {"short": 10, "shared prefix": 4, "long": 1, "cancelled": 3, "slow reader": 1}
MAX_GROWTH = 2**24  # bytes, after the first round


class Busy(Exception):
    """The server refused a request because its queue is full."""


class Traffic:
    """Sends random requests over all three protocols, and counts their outcomes and failures."""

    def __init__(self, model, http, channel):
        self.http, self.native, self.vllm = http, InferenceStub(channel), VllmEngineStub(channel)
        self.random, self.outcomes, self.failures = random.Random(0), Counter(), Counter()
        self.expected = cache(lambda prompt: model.greedy(prompt, 8))
        prefixes = [tiny.random_prompt(length, length) for length in (33, 70, 150)]
        self.known = [tuple(prefix + tiny.random_prompt(n, n)) for prefix in prefixes for n in (1, 5, 18)]

    async def over_http(self, prompt, stream, **sampling):
        body = dict(prompt=prompt, stream=stream, temperature=0, ignore_eos=True, return_token_ids=True) | sampling
        async with self.http.post("/v1/completions", json=body) as reply:
            if reply.status == 429:
                raise Busy
            reply.raise_for_status()
            async for line in reply.content:
                if (text := line.removeprefix(b"data: ")).startswith(b"{"):
                    yield json.loads(text)["choices"][0]["token_ids"]

    async def over_grpc(self, prompt, stream, **sampling):
        sampling = dict(temperature=0, ignore_eos=True) | sampling
        request = GenerateRequest(prompt_token_ids=dict(ids=prompt), sampling=sampling)
        call = (self.native.GenerateStream if stream else self.native.Generate)(request)
        async with aclosing(replies_of(call, stream)) as replies:
            async for reply in replies:
                yield reply.choices[0].token_ids

    async def over_vllm_grpc(self, prompt, stream, **sampling):
        call = self.vllm.Generate(vllm_request(prompt, stream=stream, **sampling))
        async with aclosing(replies_of(call, True)) as replies:
            async for reply in replies:
                yield reply.chunk.token_ids if stream else reply.complete.output_ids

    async def request(self, kind):
        choose, sampling, pause, expected = self.random.choice, dict(max_tokens=8), 0, None
        prompt = self.random.choices(range(256), k=self.random.randint(1, 20))
        if kind in ("canary", "shared prefix", "burst"):
            prompt = list(choose(self.known))
            expected = self.expected(tuple(prompt))
        elif kind == "long":
            prompt, sampling = self.random.choices(range(256), k=self.random.randint(200, 440)), dict(max_tokens=60)
        elif kind == "slow reader":
            sampling, pause = dict(max_tokens=30, logprobs=20), 0.02
        elif kind == "cancelled":
            sampling = dict(max_tokens=400)
        else:
            sampling |= choose([{}, dict(temperature=1, top_p=0.9), dict(temperature=1, frequency_penalty=1)])
        protocol, tokens = choose([self.over_http, self.over_http, self.over_grpc, self.over_vllm_grpc]), []
        try:
            async with (
                asyncio.timeout(self.random.uniform(0, 0.3) if kind == "cancelled" else PATIENCE),
                aclosing(protocol(prompt, choose([True, bool(pause)]), **sampling)) as pieces,
            ):
                async for piece in pieces:
                    tokens += piece
                    await asyncio.sleep(pause)
            right = tokens == expected if expected else len(tokens) == sampling["max_tokens"]
            (self.outcomes if right else self.failures)[f"{kind}: {'answered' if right else 'wrong'}"] += 1
        except Busy:
            self.outcomes[f"{kind}: turned away"] += 1
            await asyncio.sleep(0.05)
        except TimeoutError:
            (self.outcomes if kind == "cancelled" else self.failures)[f"{kind}: unanswered"] += 1
        except (aiohttp.ClientError, grpc.RpcError, KeyError) as error:
            self.failures[f"{kind}: {error!r}"] += 1

    async def round(self, requests):
        kinds = self.random.choices(list(KINDS), list(KINDS.values()), k=requests)

        async def client():
            while kinds and not self.failures:
                await self.request(kinds.pop())

        async def load():
            await asyncio.gather(*(client() for _ in range(CLIENTS)))
            await asyncio.gather(*(self.request("burst") for _ in range(10 * (SEQUENCES + QUEUED))))

        loading = asyncio.create_task(load())
        while not loading.done():
            await self.request("canary")
        await loading


async def replies_of(call, stream):
    try:
        if stream:
            async for reply in call:
                yield reply
        else:
            yield await call
    except grpc.RpcError as error:
        raise Busy if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED else error from None
    finally:
        call.cancel()


async def soak(model, server, requests):
    """Runs the rounds, and returns the outcomes, the failures, and the server's resident size after each round."""
    sizes, rounds, started = [], max(requests // ROUND, 3), time.monotonic()
    async with (
        aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0), read_bufsize=2**20) as http,
        grpc.aio.insecure_channel(server.target) as channel,
    ):
        traffic = Traffic(model, http, channel)
        for index in range(rounds):
            await traffic.round(-(-requests // rounds))
            await asyncio.to_thread(server.wait_until_idle)  # This waits until every block is free.
            await asyncio.to_thread(
                wait_for, lambda: not server.vllm.GetServerInfo(GetServerInfoRequest()).active_requests
            )
            sizes.append(psutil.Process(server.process.pid).memory_info().rss)
            print(
                f"round {index + 1} of {rounds}: {time.monotonic() - started:.0f} s, {sizes[-1] / 1e6:.1f} MB",
                flush=True,
            )
    return traffic.outcomes, traffic.failures, sizes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000, help="mixed requests, besides bursts and canaries")
    parser.add_argument("--scale", type=float, default=1, help="scales the heavy clients' prompts and counts")
    arguments = parser.parse_args()
    limits = [f"--max-num-seqs={SEQUENCES}", f"--max-num-queued-reqs={QUEUED}", "--max-num-batched-tokens=64"]
    limits += ["--async-scheduling", f"--kv-cache-memory-bytes={POOL_TOKENS * 2048}"]
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.write(Path(folder))
        with Server(folder, *limits, JAX_LOG_COMPILES="1") as server:
            outcomes, failures, sizes = asyncio.run(soak(model, server.ready(), arguments.requests))
            outcomes["preemptions"] = int(server.metric("num_preemptions_total"))
            outcomes["cached prompt tokens"] = int(server.metric("prefix_cache_hits_total"))
            status = server.stop()
    warm_up, _, serving = server.log.partition("Ready.\n")
    needed = ["canary: answered", "burst: turned away", "cancelled: unanswered", "preemptions", "cached prompt tokens"]
    failures.update(f"the load had no {name}" for name in needed if not outcomes[name])
    checks = {
        "a program was compiled after warm-up": "Compiling" in serving or "Compiling" not in warm_up,
        "the server failed, or logged a traceback": status or "Traceback" in serving,
        "memory grew": max(sizes) - sizes[0] > MAX_GROWTH,
    }
    failures.update(name for name, failed in checks.items() if failed)
    failures.update(heavy_clients.report(arguments.scale))
    for prefix, counts in (("", outcomes), ("FAILED ", failures)):
        for name, count in sorted(counts.items()):
            print(f"{count:8} {prefix}{name}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())

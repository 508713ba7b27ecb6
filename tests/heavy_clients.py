"""Runs clients that ask for as much as they can, and measures how each delays a stream, a short request and a probe.

The times are only reported. A run fails only if the heavy client or one of those bystanders gets a wrong answer.
"""

import asyncio
import json
import resource
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
import httpx
import psutil
import tiny
from servers import PATIENCE, Server, wait_for

SLOTS, QUEUED, CONTEXT = 64, 2048, 32768
SMALL = dict(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1, head_dim=32)
AMBIGUOUS = 'start: s "!"\ns: s s | s s s | "a"'  # "!" is token 0
ENDLESS = dict(prompt="a", max_tokens=CONTEXT, ignore_eos=True)


def head(length, path="/v1/completions"):
    return f"POST {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n".encode()


def request(path="/v1/completions", **fields):
    body = json.dumps(fields).encode()
    return head(len(body), path) + body


def send(server, data):
    connection = socket.create_connection(("127.0.0.1", server.port), 10 * PATIENCE)
    connection.sendall(data)
    return connection


def status_of(connection):
    """Reads a whole reply and returns its status. Parsing the body would delay the bystanders' threads."""
    with connection, connection.makefile("rb") as reply:
        status = int(reply.readline().split()[1])
        while reply.read(2**20):
            pass
    return status


def empty_messages(count):
    """Returns a serialized ChatRequest with `count` empty messages."""
    size = 2 * count
    return b"\x12" + bytes(size >> shift & 0x7F | 0x80 * (shift < 28) for shift in range(0, 35, 7)) + b"\n\0" * count


def long_prompt(server, scale):
    return status_of(send(server, request(prompt=tiny.random_prompt(int(30_000 * scale))))) == 200


def many_completions(server, scale):
    return status_of(send(server, request(prompt="a", n=128, max_tokens=int(1000 * scale), ignore_eos=True))) == 200


def huge_text(server, _):
    return status_of(send(server, request("/tokenize", prompt="tide " * 3_200_000))) == 400


def abandoned_choices(server, _):
    abandoned = request(prompt="a", guided_choice=[f"option {i}" for i in range(30_000)])
    for _ in range(8):
        send(server, abandoned).close()
    return status_of(send(server, request(prompt="a", guided_choice=[f"option {i}" for i in range(5000)]))) == 200


def echoed_prompts(server, scale):
    prompts = [tiny.random_prompt(int(20_000 * scale), seed) for seed in range(1, 9)]
    return status_of(send(server, request(prompt=prompts, n=128, echo=True, max_tokens=1))) == 200


def empty_chat_messages(server, _):
    call = server.channel.unary_unary("/tpuserve.v1.Inference/Chat").future(empty_messages(2_000_000))
    return call.code() == grpc.StatusCode.INVALID_ARGUMENT


def slow_grammar(server, _):
    slow = request(prompt="a", n=32, max_tokens=2000, guided_grammar=AMBIGUOUS, logit_bias={"0": -100})
    return status_of(send(server, slow)) == 400


def headers_only(server, _):
    with ExitStack() as connections:
        for _ in range(SLOTS + QUEUED + 100):
            connections.enter_context(send(server, head(100)))
        return status_of(send(server, request(prompt="a"))) == 200


def burst(server, scale):
    data = request(prompt="a", max_tokens=8, stream=True)

    async def one():
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(data)
        reply = await reader.read()
        writer.close()
        return reply.endswith(b"[DONE]\n\n\r\n0\r\n\r\n") or reply.startswith(b"HTTP/1.1 429")

    async def everyone():
        return await asyncio.gather(*(one() for _ in range(int(2400 * scale))))

    return all(asyncio.run(everyone()))


CLIENTS = [
    long_prompt,
    many_completions,
    huge_text,
    abandoned_choices,
    echoed_prompts,
    empty_chat_messages,
    slow_grammar,
    headers_only,
    burst,
]


def longest_gap(server, started, done):
    """Streams completions until `done`, and returns the longest time between two chunks."""
    longest = 0
    while not done.is_set():
        with httpx.stream("POST", f"{server.url}/v1/completions", json=ENDLESS | dict(stream=True), timeout=None) as r:
            last = None
            for _ in r.raise_for_status().iter_raw():
                longest, last = max(longest, time.monotonic() - (last or time.monotonic())), time.monotonic()
                started.set()
                if done.is_set():
                    break
    return longest


def longest_wait(server, done, data, statuses):
    """Repeats a request until `done`, each time on a new connection as a probe does, and returns the longest wait."""
    longest = 0
    while not done.wait(0.05):
        began = time.monotonic()
        status = status_of(send(server, data))
        assert status in statuses, f"a bystander got {status}"
        longest = max(longest, time.monotonic() - began)
    return longest


def peak_growth(server, done):
    """Returns the peak growth of the server's resident memory until `done`, in MB."""
    process = psutil.Process(server.process.pid)
    first = peak = process.memory_info().rss
    while not done.wait(0.02):
        peak = max(peak, process.memory_info().rss)
    return (peak - first) / 1e6


def beside_bystanders(server, client, scale):
    """Runs one heavy client. Returns whether its answer was right, and the futures of the four measurements."""
    started, done = threading.Event(), threading.Event()
    live = b"GET /live HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n"
    short = request(prompt="short", max_tokens=1)
    with ThreadPoolExecutor(4) as threads:
        try:
            figures = [threads.submit(longest_gap, server, started, done)]
            wait_for(lambda: started.is_set() or figures[0].done())
            figures.append(threads.submit(longest_wait, server, done, short, {200, 429} if client is burst else {200}))
            figures.append(threads.submit(longest_wait, server, done, live, {200}))
            figures.append(threads.submit(peak_growth, server, done))
            is_right = client(server, scale)
            time.sleep(0.2)
        finally:
            done.set()
    server.wait_until_idle()
    return is_right, figures


def report(scale):
    """Prints a row for each heavy client, and returns the failures."""
    failures, (_, max_files) = [], resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    with tempfile.TemporaryDirectory() as folder:
        tiny.write(Path(folder), max_position_embeddings=CONTEXT, **SMALL)
        with Server(folder, f"--max-num-seqs={SLOTS}", f"--max-num-queued-reqs={QUEUED}") as server:
            server.ready()
            print(f"{'beside':20}{'stream gap, s':>16}{'short request, s':>18}{'/live, s':>10}{'growth, MB':>12}")
            for client in CLIENTS:
                name, (is_right, figures) = client.__name__.replace("_", " "), beside_bystanders(server, client, scale)
                failures += [f"{name}: {figure.exception()!r}" for figure in figures if figure.exception()]
                failures += [] if is_right else [f"{name}: wrong"]
                gap, short, live, growth = (float("nan") if each.exception() else each.result() for each in figures)
                print(f"{name:20}{gap:16.2f}{short:18.2f}{live:10.2f}{growth:12.0f}", flush=True)
            if server.stop() or "Traceback" in server.log:
                failures.append("the heavy clients' server failed, or logged a traceback")
    return failures

"""Starts real server processes on loopback for tests, and connects standard clients to them."""

import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from functools import cached_property
from pathlib import Path

import grpc
import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families
from smg_grpc_proto.generated import vllm_engine_pb2, vllm_engine_pb2_grpc

from tpu_serve import Client

COMMAND = Path(sys.executable).with_name("tpu-serve")
BADLY_TIMED = [sys.executable, Path(__file__).with_name("badly_timed.py")]
KEY = "key-that-must-not-be-logged"
METADATA = [("authorization", f"Bearer {KEY}")]
PROMPT = "A private tide"
PATIENCE = 120  # A timeout in seconds, which only ends a test that would otherwise hang.


def wait_for(condition):
    """Polls until the condition returns a true value, and returns that value."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.02)
    return result


def vllm_request(prompt=PROMPT, *, stream=False, request_id="", **sampling):
    """Returns a request for vLLM's gRPC service, by default for 8 greedy tokens."""
    source = dict(text=prompt) if isinstance(prompt, str) else dict(tokenized=dict(input_ids=prompt))
    sampling = dict(temperature=0, max_tokens=8, ignore_eos=True) | sampling
    return vllm_engine_pb2.GenerateRequest(request_id=request_id, stream=stream, sampling_params=sampling, **source)


class Server:
    """A `tpu-serve serve` process. As a context manager, it waits until the process listens, and kills it on exit."""

    def __init__(self, model, *flags, command=(COMMAND,), **environment):
        words = [*command, "serve", model, "--port=0", "--grpc-port=0", "--dtype=float32", "--no-use-tqdm-on-load"]
        self.start([*words, *flags], os.environ | environment)

    def start(self, words, environment):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(words, stderr=self._log, env=environment)

    def __enter__(self):
        self.url, self.target = self.logged(r"Listening on (\S+) and, for gRPC, on (\S+)\.\n").groups()
        self.port = int(self.url.rpartition(":")[2])
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        print(self.log[-4000:])

    @property
    def log(self):
        return os.pread(self._log.fileno(), 10**8, 0).decode()

    def logged(self, pattern):
        """Waits until the log matches the pattern and returns the match. It fails if the process exits first."""
        wait_for(lambda: re.search(pattern, self.log) or self.process.poll() is not None)
        found = re.search(pattern, self.log)
        assert found, self.log
        return found

    def ready(self):
        self.logged("Ready.\n")
        return self

    def cap_memory(self, headroom=2**30):
        """Limits the process to `headroom` bytes more than it has allocated so far."""
        limit = psutil.Process(self.process.pid).memory_info().data + headroom
        resource.prlimit(self.process.pid, resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
        return self

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(PATIENCE)

    @cached_property
    def http(self):
        return httpx.Client(base_url=self.url, headers=METADATA, timeout=PATIENCE, trust_env=False)

    @cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=PATIENCE)

    @cached_property
    def client(self):
        return Client(self.target, api_key=KEY, timeout=PATIENCE)

    @cached_property
    def channel(self):
        return grpc.insecure_channel(self.target)

    @cached_property
    def vllm(self):
        return vllm_engine_pb2_grpc.VllmEngineStub(self.channel)

    def metric(self, name, **labels):
        """Returns the value of the one sample of `vllm:<name>` that has these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"vllm:{name}"]
        (value,) = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
        return value

    def wait_until_idle(self):
        names = ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc")
        wait_for(lambda: not any(map(self.metric, names)))

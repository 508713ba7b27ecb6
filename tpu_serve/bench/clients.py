"""The benchmark's HTTP and gRPC clients. The HTTP client uses only features that vLLM's server has too."""

import json
import ssl
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

import aiohttp
import grpc

from tpu_serve.errors import ConfigError, TpuServeError
from tpu_serve.v1 import inference_pb2 as pb
from tpu_serve.v1.inference_pb2_grpc import InferenceStub

GREEDY = {"temperature": 0.0, "ignore_eos": True}


class CallFailed(TpuServeError):
    """The server refused or aborted a call, or cannot be reached."""


class BenchClient(Protocol):
    """The calls that the benchmark makes, over either protocol."""

    async def tokenize(self, text: str) -> list[int]: ...

    def complete(self, prompt: list[int], tokens: int) -> AsyncIterator[int]:
        """Streams a greedy completion of `tokens` tokens, and yields the count so far as each chunk arrives."""

    def profiling(self) -> AbstractAsyncContextManager[None]:
        """Returns a context within which the server records a trace."""


def connect(url: str, api_key: str | None, ca_certs: str | None) -> AbstractAsyncContextManager[BenchClient]:
    """Returns a context that opens a client for the URL's protocol. `ca_certs` is the path of a PEM file."""
    scheme, separator, _ = url.partition("://")
    connectors = {"http": _connect_http, "https": _connect_http, "grpc": _connect_grpc, "grpcs": _connect_grpc}
    if not separator or scheme not in connectors:
        raise ConfigError(f"the URL must begin with one of {', '.join(f'{name}://' for name in connectors)}")
    try:
        ca_pem = None if ca_certs is None else Path(ca_certs).read_text()
        ssl.create_default_context(cadata=ca_pem)
    except (OSError, TypeError, ValueError) as error:
        raise ConfigError(f"--ssl-ca-certs is not a file of PEM certificates: {error}") from None
    return connectors[scheme](url, {"authorization": f"Bearer {api_key}"} if api_key else {}, ca_pem)


@asynccontextmanager
async def _connect_http(url: str, headers: dict[str, str], ca_pem: str | None) -> AsyncIterator[BenchClient]:
    connector = aiohttp.TCPConnector(limit=0, ssl=ssl.create_default_context(cadata=ca_pem))
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=aiohttp.ClientTimeout()) as session:
        yield _HttpClient(session, url.rstrip("/").removesuffix("/v1"))


class _HttpClient:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url

    async def tokenize(self, text: str) -> list[int]:
        async with self._post("/tokenize", {"prompt": text, "add_special_tokens": False}) as response:
            return (await response.json())["tokens"]

    async def complete(self, prompt: list[int], tokens: int) -> AsyncIterator[int]:
        stream_options = {"include_usage": True, "continuous_usage_stats": True}
        body = GREEDY | {"prompt": prompt, "max_tokens": tokens, "stream": True, "stream_options": stream_options}
        async with self._post("/v1/completions", body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if "error" in chunk:
                        raise CallFailed(repr(chunk["error"]))
                    if chunk["choices"]:
                        yield chunk["usage"]["completion_tokens"]

    @asynccontextmanager
    async def profiling(self) -> AsyncIterator[None]:
        async with self._post("/start_profile", {}):
            pass
        try:
            yield
        finally:
            async with self._post("/stop_profile", {}):
                pass

    @asynccontextmanager
    async def _post(self, path: str, body: dict[str, Any]) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.post(self._url + path, json=body) as response:
                if not response.ok:
                    raise CallFailed(f"{path} answered {response.status}: {(await response.text())[:300]!r}")
                yield response
        except aiohttp.ClientError as error:
            raise CallFailed(f"{self._url}: {error}") from None


@asynccontextmanager
async def _connect_grpc(url: str, headers: dict[str, str], ca_pem: str | None) -> AsyncIterator[BenchClient]:
    parts = urlsplit(url)
    if parts.scheme == "grpcs":
        credentials = grpc.ssl_channel_credentials(ca_pem.encode() if ca_pem else None)
        channel = grpc.aio.secure_channel(parts.netloc, credentials)
    else:
        channel = grpc.aio.insecure_channel(parts.netloc)
    async with channel:
        yield _GrpcClient(InferenceStub(channel), tuple(headers.items()))


class _GrpcClient:
    def __init__(self, stub: InferenceStub, metadata: tuple[tuple[str, str], ...]) -> None:
        self._stub, self._metadata = stub, metadata

    async def tokenize(self, text: str) -> list[int]:
        request = pb.TokenizeRequest(prompt=text, add_special_tokens=False)
        try:
            return list((await self._stub.Tokenize(request, metadata=self._metadata)).token_ids)
        except grpc.aio.AioRpcError as error:
            raise _call_failed(error) from None

    async def complete(self, prompt: list[int], tokens: int) -> AsyncIterator[int]:
        request = pb.GenerateRequest(prompt_token_ids={"ids": prompt}, sampling=GREEDY | {"max_tokens": tokens})
        try:
            async for response in self._stub.GenerateStream(request, metadata=self._metadata):
                yield response.usage.completion_tokens
        except grpc.aio.AioRpcError as error:
            raise _call_failed(error) from None

    def profiling(self) -> AbstractAsyncContextManager[None]:
        raise ConfigError("--profile needs the server's HTTP URL")


def _call_failed(error: grpc.aio.AioRpcError) -> CallFailed:
    return CallFailed(f"{error.code().name}: {error.details()!r}")

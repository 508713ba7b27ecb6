"""The routes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tpu_serve.serving.errors import CallError, as_call_error
from tpu_serve.serving.http import requests
from tpu_serve.serving.http.guard import Guard
from tpu_serve.serving.http.replies import ChatWriter, CompletionWriter, Writer, error_body, event
from tpu_serve.serving.job import Job
from tpu_serve.serving.service import Service

PART_BYTES = 2**16

Handler = Callable[[Service, Job, bytes], Awaitable[Response]]


def make_app(service: Service, is_loopback: bool) -> Starlette:
    async def health(_: Request) -> Response:
        service.require_ready()
        return Response()

    async def live(_: Request) -> Response:
        if service.failure:  # loading and draining are no reasons for a restart
            service.require_ready()
        return Response()

    async def metrics(_: Request) -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [_model_card(service, name) for name in service.names]})

    async def model(request: Request) -> Response:
        return JSONResponse(_model_card(service, service.require_model(request.path_params["name"])))

    async def own_version(_: Request) -> Response:
        return JSONResponse({"version": version("tpu-serve")})

    async def profile(request: Request) -> Response:
        service.require_ready()
        await service.profiler.switch(on=request.scope["path"] == "/start_profile")
        return Response()

    posts: dict[str, Handler] = {
        "/v1/chat/completions": partial(_generate, requests.read_chat, ChatWriter),
        "/v1/completions": partial(_generate, requests.read_completion, CompletionWriter),
        "/tokenize": _tokenize,
        "/detokenize": _detokenize,
    }
    routes = [
        *(Route(path, _JobEndpoint(service, handler), methods=["POST"]) for path, handler in posts.items()),
        *(Route(path, profile, methods=["POST"]) for path in ("/start_profile", "/stop_profile")),
        Route("/health", health),
        Route("/live", live),
        Route("/metrics", metrics),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/version", own_version),
    ]
    origins = service.config.allowed_origins
    middleware = [
        Middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]),
        Middleware(_Guarded, Guard(service.config, service.keys, is_loopback)),
    ]
    handlers: Any = {CallError: lambda _, error: _refusal(error), HTTPException: _no_such_route}
    app = Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)
    app.router.redirect_slashes = False
    return app


@dataclass(frozen=True)
class _Guarded:
    """It stands before the router, so that no route can be left out."""

    app: ASGIApp
    guard: Guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self.guard.objection(scope["method"], scope["path"], Headers(scope=scope))
        await (_refusal(error) if error else self.app)(scope, receive, send)


@dataclass(frozen=True)
class _JobEndpoint:
    """Holds a job from before the body is read until the reply is sent, and ends it if the client leaves."""

    service: Service
    handler: Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with self.service.open(request.headers.get("authorization", "")) as job, suppress(ClientDisconnect):
            body = await self._body(job, request)
            watcher = asyncio.create_task(self._watch(job, receive))
            try:
                await _send(await self._respond(job, body), job, send)
            finally:
                watcher.cancel()

    async def _respond(self, job: Job, body: bytes) -> Response:
        try:
            await self.service.admit(job)
            return await self.handler(self.service, job, body)
        except Exception as error:  # noqa: BLE001  (every failure gets OpenAI's shape)
            return _refusal(as_call_error(error))
        finally:
            job.end_preparing()  # before the reply is sent, which the client can delay

    async def _body(self, job: Job, request: Request) -> bytes:
        config = self.service.config
        too_large = CallError(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the body is over the limit of {config.max_request_bytes} bytes"
        )
        if int(request.headers.get("content-length", 0)) > config.max_request_bytes:
            raise too_large
        try:
            async with asyncio.timeout(config.client_timeout):
                async for chunk in request.stream():
                    if len(job.upload) + len(chunk) > config.max_request_bytes:
                        raise too_large
                    self.service.receive(job, len(chunk))
                    job.upload += chunk
        except TimeoutError:
            raise CallError(HTTPStatus.REQUEST_TIMEOUT, f"the body took over {config.client_timeout:g} s") from None
        body, job.upload = bytes(job.upload), bytearray()
        return body

    async def _watch(self, job: Job, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.service.fail(job, CallError(HTTPStatus.REQUEST_TIMEOUT, "the client has left"))


async def _send(response: Response, job: Job, send: Send) -> None:
    """In parts, since the transport would buffer a whole reply, unseen by the queue's limit and by a drain."""

    async def send_body(body: bytes | memoryview) -> None:
        for start in range(0, len(body), PART_BYTES):
            await send({"type": "http.response.body", "body": body[start : start + PART_BYTES], "more_body": True})
            job.note_progress()

    await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
    if isinstance(response, StreamingResponse):
        async for events in response.body_iterator:
            await send_body(events.encode() if isinstance(events, str) else events)
    else:
        await send_body(response.body)
    await send({"type": "http.response.body"})


async def _generate(
    read: Callable[[bytes], requests.Parsed], kind: type[Writer], service: Service, job: Job, body: bytes
) -> Response:
    parsed = await job.compute(read, body)
    writer = kind(parsed, service.require_model(parsed.reply.model), job.usage, service.engine.intake)
    job.repeats_prompt = parsed.reply.echo or parsed.reply.return_token_ids
    await service.start(job, parsed.call)
    if not parsed.reply.stream:
        parts = writer.whole(await job.result(writer.choices))
        length = {"content-length": str(sum(map(len, parts)))}
        return StreamingResponse(_each_of(parts), media_type="application/json", headers=length)
    return StreamingResponse(
        _events(job, writer), media_type="text/event-stream", headers={"cache-control": "no-cache"}
    )


async def _each_of(parts: list[bytes]) -> AsyncIterator[bytes]:
    for part in parts:
        yield part


async def _events(job: Job, writer: Writer) -> AsyncIterator[bytes]:
    try:
        async for events in job.stream(writer.events):
            yield events
        yield writer.last_events()
    except Exception as error:  # noqa: BLE001  (the status has been sent, so an event must tell)
        yield event(error_body(as_call_error(error)))


async def _tokenize(service: Service, job: Job, body: bytes) -> Response:
    asked, intake = await job.compute(requests.read_tokenize, body), service.engine.intake
    service.require_model(asked.model)
    tokens = await service.tokenize(job, asked.source, asked.add_special_tokens)

    def respond() -> Response:
        strings = (
            list(map(intake.require_tokenizer("text").core.id_to_token, tokens)) if asked.return_token_strs else None
        )
        return JSONResponse(
            {"count": len(tokens), "max_model_len": intake.max_model_len, "tokens": tokens, "token_strs": strings}
        )

    return await job.compute(respond)


async def _detokenize(service: Service, job: Job, body: bytes) -> Response:
    def respond() -> Response:
        asked = requests.read_detokenize(body)
        service.require_model(asked.model)
        return JSONResponse({"prompt": service.preparer.detokenize(asked.tokens)})

    return await job.compute(respond)


def _model_card(service: Service, name: str) -> dict[str, Any]:
    service.require_ready()
    card = {"id": name, "object": "model", "created": int(service.started_at), "owned_by": "tpu-serve"}
    return card | {"root": service.model, "max_model_len": service.engine.intake.max_model_len}


def _no_such_route(request: Request, error: HTTPException) -> Response:
    message = f"there is no route {request.method} {request.scope['path']}"
    return _refusal(CallError(HTTPStatus(error.status_code), message), dict(error.headers or {}))


def _refusal(error: CallError, headers: dict[str, str] | None = None) -> Response:
    standard = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
    return JSONResponse(error_body(error), error.status, headers or standard.get(error.status))

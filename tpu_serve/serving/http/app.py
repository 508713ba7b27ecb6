"""Defines the HTTP routes, and carries each POST from its body to its reply."""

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
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tpu_serve.serving.call import CallError, as_call_error
from tpu_serve.serving.http.guard import Guard
from tpu_serve.serving.http.replies import ChatWriter, CompletionWriter, ReplyWriter, error_event, error_response
from tpu_serve.serving.http.requests import (
    ChatCompletionRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeRequest,
)
from tpu_serve.serving.job import Job
from tpu_serve.serving.service import Service

PART_BYTES = 2**16  # A reply is sent in parts of this size.

Handler = Callable[[Service, Job, bytes], Awaitable[Response]]


def make_app(service: Service, is_loopback: bool) -> Starlette:
    async def health(_: Request) -> Response:
        service.require_ready()
        return Response()

    async def live(_: Request) -> Response:
        if service.failure:  # Loading and draining are not reasons to restart the server.
            service.require_ready()
        return Response()

    async def metrics(_: Request) -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [_model_card(service, name) for name in service.model_names]})

    async def model(request: Request) -> Response:
        return JSONResponse(_model_card(service, service.require_model(request.path_params["name"])))

    async def server_version(_: Request) -> Response:
        return JSONResponse({"version": version("tpu-serve")})

    async def profile(request: Request) -> Response:
        service.require_ready()
        await service.profiler.switch(on=request.scope["path"] == "/start_profile")
        return Response()

    posts: dict[str, Handler] = {
        "/v1/chat/completions": partial(_generate, ChatCompletionRequest, ChatWriter),
        "/v1/completions": partial(_generate, CompletionRequest, CompletionWriter),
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
        Route("/version", server_version),
    ]
    origins = service.config.allowed_origins
    middleware = [
        Middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]),
        Middleware(Guard, service.config, service.keys, is_loopback),
    ]
    handlers: Any = {CallError: lambda _, error: error_response(error), HTTPException: _no_such_route}
    app = Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)
    app.router.redirect_slashes = False
    return app


@dataclass(frozen=True)
class _JobEndpoint:
    """Serves a POST route within a job, which lasts until the reply is sent or the client disconnects."""

    service: Service
    handler: Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with self.service.open_job(request.headers.get("authorization", "")) as job, suppress(ClientDisconnect):
            body = await self._read_body(job, request)
            watcher = asyncio.create_task(self._fail_on_disconnect(job, receive))
            try:
                await _send(await self._respond(job, body), job, send)
            finally:
                watcher.cancel()

    async def _respond(self, job: Job, body: bytes) -> Response:
        try:
            await self.service.admit(job)
            return await self.handler(self.service, job, body)
        except Exception as error:  # noqa: BLE001  (every failure is reported in OpenAI's error format)
            return error_response(as_call_error(error))
        finally:
            job.end_preparing()  # Let the next call be prepared now, since a slow client can delay the reply.

    async def _read_body(self, job: Job, request: Request) -> bytes:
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
                    self.service.admission.add_bytes(job, len(chunk))
                    job.upload += chunk
        except TimeoutError:
            raise CallError(HTTPStatus.REQUEST_TIMEOUT, f"the body took over {config.client_timeout:g} s") from None
        body, job.upload = bytes(job.upload), bytearray()
        return body

    async def _fail_on_disconnect(self, job: Job, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.service.outputs.fail(job, CallError(HTTPStatus.REQUEST_TIMEOUT, "the client has left"))


async def _send(response: Response, job: Job, send: Send) -> None:
    """Sends a response in parts, at the pace at which the client reads.

    Given the whole reply at once, the transport would buffer it where neither admission nor a drain accounts for it.
    """

    async def send_body(body: bytes | memoryview) -> None:
        for start in range(0, len(body), PART_BYTES):
            await send({"type": "http.response.body", "body": body[start : start + PART_BYTES], "more_body": True})
            job.reset_client_timeout()

    await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
    if isinstance(response, StreamingResponse):
        async for events in response.body_iterator:
            await send_body(events.encode() if isinstance(events, str) else events)
    else:
        await send_body(response.body)
    await send({"type": "http.response.body"})


async def _generate(
    request_type: type[GenerationRequest], writer_type: type[ReplyWriter], service: Service, job: Job, body: bytes
) -> Response:
    """Handles a completion or a chat completion: parses the body, submits the call, and builds the response."""
    call, options = await job.run(request_type.parse, body)
    writer = writer_type(call, options, service.require_model(options.model), job.usage, service.engine.intake)
    job.repeats_prompt = options.echo or options.return_token_ids
    await service.submit(job, call)
    if not options.stream:
        parts = writer.full_reply(await job.result(writer.choices))
        length = {"content-length": str(sum(map(len, parts)))}
        return StreamingResponse(_each_of(parts), media_type="application/json", headers=length)
    return StreamingResponse(
        _events(job, writer), media_type="text/event-stream", headers={"cache-control": "no-cache"}
    )


async def _each_of(parts: list[bytes]) -> AsyncIterator[bytes]:
    for part in parts:
        yield part


async def _events(job: Job, writer: ReplyWriter) -> AsyncIterator[bytes]:
    try:
        async for events in job.stream(writer.events):
            yield events
        yield writer.last_events()
    except Exception as error:  # noqa: BLE001  (the status has already been sent, so an event reports the error)
        yield error_event(as_call_error(error))


async def _tokenize(service: Service, job: Job, body: bytes) -> Response:
    request, intake = await job.run(TokenizeRequest.parse, body), service.engine.intake
    service.require_model(request.model)
    tokens = await service.tokenize(job, request.to_prompt(), request.add_special_tokens)

    def respond() -> Response:
        strings = (
            list(map(intake.require_tokenizer("text").core.id_to_token, tokens)) if request.return_token_strs else None
        )
        return JSONResponse(
            {"count": len(tokens), "max_model_len": intake.max_model_len, "tokens": tokens, "token_strs": strings}
        )

    return await job.run(respond)


async def _detokenize(service: Service, job: Job, body: bytes) -> Response:
    def respond() -> Response:
        request = DetokenizeRequest.parse(body)
        service.require_model(request.model)
        return JSONResponse({"prompt": service.preparer.detokenize(request.tokens)})

    return await job.run(respond)


def _model_card(service: Service, name: str) -> dict[str, Any]:
    service.require_ready()
    card = {"id": name, "object": "model", "created": int(service.started_at), "owned_by": "tpu-serve"}
    return card | {"root": service.model, "max_model_len": service.engine.intake.max_model_len}


def _no_such_route(request: Request, error: HTTPException) -> Response:
    message = f"there is no route {request.method} {request.scope['path']}"
    return error_response(CallError(HTTPStatus(error.status_code), message), dict(error.headers or {}))

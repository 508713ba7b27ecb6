"""Implements `tpuserve.v1.Inference`, tpu-serve's native gRPC service."""

from functools import partial
from importlib.metadata import version
from typing import Any

from grpc.aio import ServicerContext

from tpu_serve.errors import RequestError
from tpu_serve.outputs import Logprob
from tpu_serve.serving import limits
from tpu_serve.serving.call import Call, Chat, Choice, Prompt, Usage, top_logprobs
from tpu_serve.serving.grpc.rpc import job_rpc, present_fields, rpc
from tpu_serve.serving.job import Job
from tpu_serve.serving.service import Service
from tpu_serve.v1 import inference_pb2 as pb
from tpu_serve.v1.inference_pb2_grpc import InferenceServicer
from tpu_serve.validation import reported_as

GenerationRequest = pb.GenerateRequest | pb.ChatRequest

TOOL_CHOICES = {pb.TOOL_MODE_AUTO: "auto", pb.TOOL_MODE_NONE: "none", pb.TOOL_MODE_REQUIRED: "required"}


class Inference(InferenceServicer):
    """Converts each request to a `Call`, and its choices to `GenerateResponse` messages."""

    def __init__(self, service: Service) -> None:
        self.service = service

    async def _unary(self, request: GenerationRequest, _: ServicerContext, job: Job) -> pb.GenerateResponse:
        await self.service.submit(job, await job.run(self._call, request))
        response, *later = await job.result(partial(_response, job.usage))
        for part in later:
            response.MergeFrom(part)
        return response

    async def _streaming(self, request: GenerationRequest, context: ServicerContext, job: Job) -> None:
        await self.service.submit(job, await job.run(self._call, request))
        async for response in job.stream(partial(_response, job.usage)):
            await context.write(response)

    Generate, GenerateStream = map(job_rpc(pb.GenerateRequest), (_unary, _streaming))
    Chat, ChatStream = map(job_rpc(pb.ChatRequest), (_unary, _streaming))

    @job_rpc(pb.TokenizeRequest)
    async def Tokenize(self, request: pb.TokenizeRequest, _: ServicerContext, job: Job) -> pb.TokenizeResponse:
        special = request.add_special_tokens if request.HasField("add_special_tokens") else None
        tokens = await self.service.tokenize(job, await job.run(_prompt, request), special)
        return await job.run(lambda: pb.TokenizeResponse(token_ids=tokens))

    @job_rpc(pb.DetokenizeRequest)
    async def Detokenize(self, request: pb.DetokenizeRequest, _: ServicerContext, job: Job) -> pb.DetokenizeResponse:
        return pb.DetokenizeResponse(text=await job.run(self.service.preparer.detokenize, request.token_ids))

    @rpc
    async def GetModelInfo(self, _: pb.GetModelInfoRequest, __: ServicerContext) -> pb.GetModelInfoResponse:
        service = self.service
        service.require_ready()
        return pb.GetModelInfoResponse(
            model=service.model,
            served_model_names=service.model_names,
            max_model_len=service.engine.intake.max_model_len,
            vocab_size=service.engine.intake.vocab_size,
            eos_token_ids=sorted(service.engine.intake.end_tokens),
            tool_call_parser=service.config.tool_call_parser,
            reasoning_parser=service.engine.config.reasoning_parser,
            server_version=version("tpu-serve"),
            reads_images=bool(service.engine.plan.image_config),
        )

    def _call(self, request: GenerationRequest) -> Call:
        self.service.require_model(request.model)
        sampling = present_fields(request.sampling)
        if "structured_outputs" in sampling:
            sampling["structured_outputs"] = constraint = present_fields(sampling["structured_outputs"])
            if "json" in constraint:
                constraint["json"] = limits.parse_object("the JSON schema", constraint["json"])
        score_only = sampling.get("max_tokens") == 0 and "prompt_logprobs" in sampling
        return Call(
            prompts=[_prompt(request)],
            images=present_fields(request).get("images", []),
            sampling=sampling,
            cache_salt=request.cache_salt,
            score_only=score_only,
        )


def _prompt(request: GenerationRequest | pb.TokenizeRequest) -> Prompt:
    match present_fields(request):
        case {"prompt": text}:
            return text
        case {"prompt_token_ids": tokens}:
            return list(tokens.ids)
        case {"conversation": conversation}:
            return _chat(present_fields(conversation))
    raise RequestError("the request has neither a prompt nor a conversation")


def _chat(fields: dict[str, Any]) -> Chat:
    limits.check("the number of messages", len(fields.get("messages", ())), limits.MESSAGES)
    limits.check("the number of tools", len(fields.get("tools", ())), limits.TOOLS)
    fields["messages"] = list(map(_message, fields.get("messages", ())))
    fields["tools"] = [{"function": _with_json(present_fields(tool), "parameters")} for tool in fields.get("tools", ())]
    mode = fields.pop("tool_mode", pb.TOOL_MODE_REQUIRED if "tool_name" in fields else pb.TOOL_MODE_AUTO)
    fields["tool_choice"] = TOOL_CHOICES.get(mode, mode)
    with reported_as(RequestError):
        return Chat(**_with_json(fields, "chat_template_kwargs"))


def _message(message: pb.Message) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    fields = present_fields(message) | {"tool_calls": calls or None}
    if fields.pop("parts", None):
        if message.content:
            raise RequestError("a message has both content and parts; give one")
        fields["content"] = [{"type": part.WhichOneof("kind"), **present_fields(part)} for part in message.parts]
    return fields


def _with_json(fields: dict[str, Any], name: str) -> dict[str, Any]:
    """Returns the fields with the one called `name`, if present, parsed from its JSON string."""
    return fields | {name: limits.parse_object(name, fields[name])} if name in fields else fields


def _response(usage: Usage, choices: list[Choice]) -> pb.GenerateResponse:
    response = pb.GenerateResponse(choices=map(_choice, choices), usage=vars(usage))
    request = choices[0].request
    if choices[0].first and choices[0].index == 0 and request.prompt_logprobs:
        count = request.params.prompt_logprobs
        response.prompt_logprobs.extend(map(partial(_position, count), request.prompt, request.prompt_logprobs))
    return response


def _choice(choice: Choice) -> pb.Choice:
    stop = choice.stop_reason
    return pb.Choice(
        index=choice.index,
        text=choice.text,
        token_ids=choice.token_ids,
        logprobs=map(partial(_position, choice.request.params.logprobs), choice.token_ids, choice.logprobs),
        reasoning=choice.reasoning or None,
        tool_calls=[pb.ToolCall(id=call.id, name=call.name, arguments=call.arguments) for call in choice.tool_calls],
        finish_reason=choice.finish_reason and f"FINISH_REASON_{choice.finish_reason.upper()}",
        stop_string=stop if isinstance(stop, str) else None,
        stop_token_id=stop if isinstance(stop, int) else None,
    )


def _position(count: int | None, token: int, entries: dict[int, Logprob] | None) -> pb.Position:
    if entries is None:
        return pb.Position(token=pb.Logprob(token_id=token))
    top = [pb.Logprob(token_id=other, **vars(entry)) for other, entry in top_logprobs(entries, count)]
    return pb.Position(token=pb.Logprob(token_id=token, **vars(entries[token])), top=top)

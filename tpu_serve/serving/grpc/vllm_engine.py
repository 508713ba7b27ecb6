"""Implements vLLM's `vllm.grpc.engine.VllmEngine` service, which gateways use. It returns token ids only."""

import json
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from grpc.aio import ServicerContext
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.common_pb2 import GetTokenizerRequest
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineServicer

from tpu_serve.errors import RequestError
from tpu_serve.outputs import Logprob
from tpu_serve.serving import limits
from tpu_serve.serving.call import Call, CallError, Choice, Usage, top_logprobs, warn_ignored
from tpu_serve.serving.grpc.rpc import authorization, job_rpc, present_fields, rpc
from tpu_serve.serving.grpc.tokenizer_bundle import TokenizerBundle
from tpu_serve.serving.job import Job
from tpu_serve.serving.service import Service, Status

# Any other request field is refused: it names files, shared memory or other hosts, or is newer than this code.
SUPPORTED_FIELDS = {"request_id", "tokenized", "text", "sampling_params", "stream", "data_parallel_rank"}
# These values stand in for unset sampling fields. This protocol cannot distinguish zero from unset, so the model's
# defaults never apply; a gateway reads those from GetModelInfo.
NEUTRAL_SAMPLING = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "max_tokens": None,
}


class VllmEngine(VllmEngineServicer):
    """Converts each request to a `Call`, and reports the server's model and load to gateways."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self._request_ids: dict[Job, str] = {}  # Only Abort uses them. Clients choose them, so they may repeat.
        self._last_request_at = 0.0
        self._tokenizer = TokenizerBundle(service.config.chat_template)

    @job_rpc(pb.GenerateRequest)
    async def Generate(self, request: pb.GenerateRequest, context: ServicerContext, job: Job) -> None:
        self._last_request_at, self._request_ids[job] = time.time(), request.request_id
        try:
            await self.service.submit(job, await job.run(_call, request))
            serialize = partial(_responses, job.usage, {}, request.stream)
            if request.stream:
                async for responses in job.stream(serialize):
                    await _send(context, responses)
            else:
                for responses in await job.result(serialize):
                    await _send(context, responses)
        finally:
            del self._request_ids[job]

    @rpc
    async def Abort(self, request: pb.AbortRequest, context: ServicerContext) -> pb.AbortResponse:
        request_ids = set(request.request_ids) - {""}
        key = self.service.keys.identify(authorization(context.invocation_metadata()))
        named = [job for job, request_id in self._request_ids.items() if request_id in request_ids]
        for job in [job for job in named if job.key_index == key]:
            if job.generations:
                self.service.outputs.abort(job)
            else:
                self.service.outputs.fail(
                    job, CallError(HTTPStatus.CONFLICT, "the request was aborted before it began")
                )
        return pb.AbortResponse()

    @rpc
    async def HealthCheck(self, _: pb.HealthCheckRequest, __: ServicerContext) -> pb.HealthCheckResponse:
        return pb.HealthCheckResponse(healthy=self.service.status is Status.READY, message=self.service.status)

    @rpc
    async def GetModelInfo(self, _: pb.GetModelInfoRequest, __: ServicerContext) -> pb.GetModelInfoResponse:
        self.service.require_ready()
        intake, config = self.service.engine.intake, self.service.engine.folder.read_json("config.json")
        return pb.GetModelInfoResponse(
            model_path=self.service.model,
            tokenizer_path=self.service.model,
            served_model_name=self.service.model_names[0],
            is_generation=True,
            max_context_length=intake.max_model_len,
            max_req_input_len=intake.max_model_len - 1,
            vocab_size=intake.vocab_size,
            model_type=config.get("model_type"),
            architectures=config.get("architectures"),
            eos_token_ids=sorted(intake.end_tokens),
            pad_token_id=config.get("pad_token_id"),
            bos_token_id=config.get("bos_token_id"),
            default_sampling_params_json=json.dumps(intake.defaults.model_dump(exclude_unset=True)),
        )

    @rpc
    async def GetTokenizer(self, _: GetTokenizerRequest, context: ServicerContext) -> None:
        self.service.require_ready()
        for chunk in await self._tokenizer.chunks(self.service.engine.folder.path):
            await context.write(chunk)

    @rpc
    async def GetServerInfo(self, _: pb.GetServerInfoRequest, __: ServicerContext) -> pb.GetServerInfoResponse:
        self.service.require_ready()
        config, plan = self.service.engine.config, self.service.engine.plan
        return pb.GetServerInfoResponse(
            server_type="vllm-grpc",
            active_requests=len(self.service.jobs),
            last_receive_timestamp=self._last_request_at,
            uptime_seconds=time.time() - self.service.started_at,
            data_parallel_size=1,
            kv_cache_dtype=config.kv_cache_dtype,
            block_size=plan.cache_size.block_size,
            max_num_seqs=plan.limits.sequences,
            engine_reasoning_parser=config.reasoning_parser,
            constrained_decoding_start="after_reasoning" if config.reasoning_parser else "first_token",
        )

    @rpc
    async def GetLoads(self, request: pb.GetLoadsRequest, _: ServicerContext) -> pb.GetLoadsResponse:
        self.service.require_ready()
        load, plan = self.service.engine_thread.stats(), self.service.engine.plan
        capacity = plan.cache_size.tokens
        requests = [generation.request for job in self.service.jobs for generation in job.generations]
        scheduler_load = pb.SchedulerLoad(
            num_running_reqs=load.running,
            num_waiting_reqs=load.waiting,
            num_total_reqs=load.running + load.waiting,
            num_used_tokens=round(load.cache_usage * capacity),
            max_total_num_tokens=capacity,
            token_usage=load.cache_usage,
            utilization=load.cache_usage,
            max_running_requests=plan.limits.sequences,
            num_waiting_uncached_tokens=sum(len(each.prompt) for each in requests if not each.started_at),
        )
        return pb.GetLoadsResponse(
            timestamp=datetime.now(UTC).isoformat(),
            version=version("tpu-serve"),
            dp_rank_count=1,
            loads=[] if request.dp_rank else [scheduler_load],
        )


async def _send(context: ServicerContext, responses: list[pb.GenerateResponse]) -> None:
    for response in responses:
        await context.write(response)


def _call(request: pb.GenerateRequest) -> Call:
    if refused := present_fields(request).keys() - SUPPORTED_FIELDS:
        raise RequestError(f"{min(refused)} is not supported: this service takes only text or token ids")
    if request.data_parallel_rank:
        raise RequestError("data_parallel_rank must be 0: this server has one engine")
    sampling: dict[str, Any] = NEUTRAL_SAMPLING | present_fields(request.sampling_params)
    if "structural_tag" in sampling:
        raise RequestError("structural_tag is not supported; use json_schema or grammar")
    if sampling.pop("spaces_between_special_tokens", None):
        warn_ignored("spaces_between_special_tokens", "text is decoded as the tokenizer has it")
    sampling["skip_special_tokens"] = request.sampling_params.skip_special_tokens
    if (kind := request.sampling_params.WhichOneof("constraint")) and (value := sampling.pop(kind)) is not False:
        sampling["structured_outputs"] = _structured_outputs(kind, value)
    keep = sampling.pop("truncate_prompt_tokens", None)
    from_first_token = sampling.pop("grammar_from_first_token", False)
    if keep is not None and keep < -1:
        raise RequestError(f"truncate_prompt_tokens must be -1 or more, but is {keep}")
    prompt = list(request.tokenized.input_ids) if request.HasField("tokenized") else request.text
    return Call(
        prompts=[prompt], sampling=sampling, truncate_prompt_tokens=keep, grammar_from_first_token=from_first_token
    )


def _structured_outputs(kind: str, value: Any) -> dict[str, Any]:
    if kind == "json_schema":
        return {"json": limits.parse_object(kind, value)}
    return {kind: list(value.choices) if kind == "choice" else value}


def _responses(
    usage: Usage, so_far: dict[int, Choice], stream: bool, choices: list[Choice]
) -> list[pb.GenerateResponse]:
    """Converts deltas to responses, and accumulates them in `so_far`.

    A chunk holds and counts only its delta. The message that completes a sequence holds its whole output.
    """
    responses = []
    for choice in choices:
        if stream:
            chunk = pb.GenerateStreamChunk(token_ids=choice.token_ids, **_shared_fields(usage, choice))
            responses.append(pb.GenerateResponse(chunk=chunk))
        if (total := so_far.setdefault(choice.index, choice)) is not choice:
            total.extend(choice)
        if total.finish_reason:
            complete = pb.GenerateComplete(
                output_ids=total.token_ids,
                finish_reason=total.finish_reason,
                matched_token_id=total.stop_reason if isinstance(total.stop_reason, int) else None,
                matched_stop_str=total.stop_reason if isinstance(total.stop_reason, str) else None,
                **_shared_fields(usage, total),
            )
            responses.append(pb.GenerateResponse(complete=complete))
    return responses


def _shared_fields(usage: Usage, choice: Choice) -> dict[str, Any]:
    """Returns the fields that a chunk and a completion message have in common."""
    request, tokens = choice.request, choice.token_ids
    fields: dict[str, Any] = vars(usage) | {"index": choice.index, "completion_tokens": len(tokens)}
    if choice.logprobs:
        fields["output_logprobs"] = pb.OutputLogProbs(
            token_ids=tokens,
            token_logprobs=[entries[token].logprob for token, entries in zip(tokens, choice.logprobs, strict=True)],
            top_logprobs=_top(choice.logprobs, request.params.logprobs),
        )
    if choice.first and tokens and request.prompt_logprobs:
        scored = zip(request.prompt, request.prompt_logprobs, strict=True)
        fields["input_logprobs"] = pb.InputLogProbs(
            token_ids=request.prompt,
            token_logprobs=[
                pb.InputTokenLogProb(value=entries[t].logprob if entries else None) for t, entries in scored
            ],
            top_logprobs=_top(request.prompt_logprobs, request.params.prompt_logprobs),
        )
    return fields


def _top(positions: Sequence[dict[int, Logprob] | None], count: int | None) -> list[pb.TopLogProbs]:
    rows = (dict(top_logprobs(entries or {}, count)) for entries in positions if count)
    return [pb.TopLogProbs(token_ids=list(row), values=[entry.logprob for entry in row.values()]) for row in rows]

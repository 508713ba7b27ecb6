"""A small client for the gRPC service. It returns the messages defined in proto/tpuserve/v1/inference.proto."""

import json
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self

import grpc

from tpu_serve.errors import RequestError
from tpu_serve.v1 import inference_pb2 as pb
from tpu_serve.v1.inference_pb2_grpc import InferenceStub

Messages = Sequence[Mapping[str, Any] | pb.Message]
Stream = Generator[pb.GenerateResponse, None, None]


class Client:
    """A blocking client for a tpu-serve server.

    The methods that generate take as keyword arguments the fields of `SamplingParams` and `cache_salt`. The `generate`
    methods also take `images`, and the `chat` methods take the fields of `Conversation`.

    A failed call raises `grpc.RpcError`. `timeout` is the deadline of each call, in seconds.
    """

    def __init__(
        self,
        target: str = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        timeout: float | None = None,
    ) -> None:
        options = [("grpc.max_receive_message_length", -1)]
        if credentials:
            self._channel = grpc.secure_channel(target, credentials, options)
        else:
            self._channel = grpc.insecure_channel(target, options)
        self._stub = InferenceStub(self._channel)
        self._options = {"timeout": timeout, "metadata": [("authorization", f"Bearer {api_key}")] if api_key else []}

    def generate(self, prompt: str | Sequence[int], **fields: Any) -> pb.GenerateResponse:
        return self._stub.Generate(_generate_request(prompt, fields), **self._options)

    def generate_stream(self, prompt: str | Sequence[int], **fields: Any) -> Stream:
        return self._stream(self._stub.GenerateStream, _generate_request(prompt, fields))

    def chat(self, messages: Messages, **fields: Any) -> pb.GenerateResponse:
        return self._stub.Chat(_chat_request(messages, fields), **self._options)

    def chat_stream(self, messages: Messages, **fields: Any) -> Stream:
        return self._stream(self._stub.ChatStream, _chat_request(messages, fields))

    def tokenize(self, text: str) -> list[int]:
        return list(self._stub.Tokenize(pb.TokenizeRequest(prompt=text), **self._options).token_ids)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self._stub.Detokenize(pb.DetokenizeRequest(token_ids=token_ids), **self._options).text

    def model_info(self) -> pb.GetModelInfoResponse:
        return self._stub.GetModelInfo(pb.GetModelInfoRequest(), **self._options)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream(self, method: Any, request: Any) -> Stream:
        """Yields the responses of a streaming call, and cancels the call if the generator is closed early."""
        call = method(request, **self._options)
        try:
            yield from call
        finally:
            call.cancel()


def _generate_request(prompt: str | Sequence[int], fields: dict[str, Any]) -> pb.GenerateRequest:
    source = {"prompt": prompt} if isinstance(prompt, str) else {"prompt_token_ids": {"ids": prompt}}
    return _request(pb.GenerateRequest, source | {"images": fields.pop("images", None)}, fields)


def _chat_request(messages: Messages, fields: dict[str, Any]) -> pb.ChatRequest:
    options = {name: fields.pop(name) for name in pb.Conversation.DESCRIPTOR.fields_by_name if name in fields}
    options["tools"] = [_json_as_text(tool, "parameters") for tool in options.get("tools") or ()]
    conversation = _json_as_text(options, "chat_template_kwargs") | {"messages": messages}
    return _request(pb.ChatRequest, {"conversation": conversation}, fields)


def _request(request_type: Any, source: dict[str, Any], sampling: dict[str, Any]) -> Any:
    salt = sampling.pop("cache_salt", None)
    if isinstance(sampling.get("stop"), str):  # protobuf would treat each character as a stop string
        sampling["stop"] = [sampling["stop"]]
    sampling["structured_outputs"] = _json_as_text(sampling.get("structured_outputs"), "json")
    try:
        return request_type(**source, sampling=sampling, cache_salt=salt)
    except (TypeError, ValueError) as error:
        raise RequestError(f"the request does not fit {request_type.DESCRIPTOR.full_name}: {error}") from None


def _json_as_text(fields: Any, name: str) -> Any:
    """Returns `fields` with the dict under `name` serialized, since the protocol carries JSON as text."""
    is_json = isinstance(fields, Mapping) and isinstance(fields.get(name), Mapping)
    return {**fields, name: json.dumps(fields[name])} if is_json else fields

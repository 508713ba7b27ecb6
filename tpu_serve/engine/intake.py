"""Turns a caller's prompt and parameters into a request, or refuses them before they reach the engine."""

import itertools
import random
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from tpu_serve.checkpoint.folder import Folder
from tpu_serve.engine.request import Request
from tpu_serve.engine.tokenizer import Tokenizer
from tpu_serve.errors import CheckpointError, RequestError
from tpu_serve.sampling_params import SamplingParams

Prompt = str | Mapping[str, Any]

DEFAULTS = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
DEFAULTS["max_new_tokens"] = "max_tokens"


class Intake:
    def __init__(
        self, folder: Folder, tokenizer: Tokenizer | None, vocab_size: int, max_model_len: int, seed: int | None
    ) -> None:
        self.tokenizer, self.vocab_size, self.max_model_len = tokenizer, vocab_size, max_model_len
        self._seeds, self._ids = random.Random(seed), itertools.count()
        generation = folder.read_json("generation_config.json", required=False)
        try:
            self.defaults = SamplingParams(
                **{ours: generation[key] for key, ours in DEFAULTS.items() if generation.get(key) is not None}
            )
        except RequestError as error:
            raise CheckpointError(f"generation_config.json: {error}") from None
        ends = [generation.get("eos_token_id", folder.read_json("config.json").get("eos_token_id"))]
        ends.append(tokenizer.pretrained.eos_token_id if tokenizer else None)
        listed = (token for end in ends for token in (end if isinstance(end, list) else [end]))
        self.end_tokens = frozenset(token for token in listed if isinstance(token, int) and 0 <= token < vocab_size)

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{purpose} needs the tokenizer, but skip_tokenizer_init is set")
        return self.tokenizer

    def request(self, prompt: Prompt, params: SamplingParams | None) -> Request:
        if not isinstance(params, SamplingParams | None):
            raise RequestError(f"sampling parameters must be a SamplingParams, not a {type(params).__name__}")
        params = SamplingParams(**dict(params or self.defaults))  # a copy, which the caller's later edits cannot reach
        text, tokens = self._read(prompt)
        room = self.max_model_len - len(tokens)
        if not tokens:
            raise RequestError("the prompt is empty")
        if room < 1:
            raise RequestError(
                f"the prompt is too long: it has {len(tokens)} tokens, and max_model_len ({self.max_model_len}) "
                "must hold them and at least one more"
            )
        if params.min_tokens > room:
            raise RequestError(f"min_tokens is {params.min_tokens}, but max_model_len leaves room for {room}")
        if params.stop:
            self.require_tokenizer("a stop string")
        self._check_tokens("stop_token_ids", params.stop_token_ids)
        self._check_tokens("logit_bias", params.logit_bias or ())
        return Request(
            str(next(self._ids)),
            text,
            tokens,
            params,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            max_tokens=min(params.max_tokens or room, room),
            end_tokens=self.end_tokens,
            tokenizer=self.tokenizer,
        )

    def _read(self, prompt: Prompt) -> tuple[str | None, list[int]]:
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(fields, Mapping) or not fields:
            raise RequestError("a prompt must be a string, or a dict with 'prompt' or 'prompt_token_ids'")
        if unknown := fields.keys() - {"prompt", "prompt_token_ids"}:
            raise RequestError(f"a prompt of this model cannot have {', '.join(sorted(map(repr, unknown)))}")
        text, tokens = fields.get("prompt"), fields.get("prompt_token_ids")
        if tokens is None:
            if not isinstance(text, str):
                raise RequestError(f"'prompt' must be a string, not a {type(text).__name__}")
            tokens = self.require_tokenizer("a text prompt").encode(text) if text else []
        if not isinstance(tokens, Iterable) or isinstance(tokens, str | bytes):
            raise RequestError("prompt_token_ids must be a list of integers")
        tokens = list(tokens)
        self._check_tokens("the prompt", tokens)
        return text, [int(token) for token in tokens]

    def _check_tokens(self, where: str, tokens: Iterable[Any]) -> None:
        """JAX would clamp an id that is out of range, and give wrong text without a word."""
        for token in tokens:
            if not isinstance(token, Integral) or isinstance(token, bool):
                raise RequestError(f"token ids must be integers, but {where} has a {type(token).__name__}")
            if not 0 <= int(token) < self.vocab_size:
                raise RequestError(
                    f"the token id {token} in {where} is out of range: the vocabulary is 0 to {self.vocab_size - 1}"
                )

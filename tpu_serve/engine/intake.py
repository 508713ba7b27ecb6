"""Turns a caller's prompt and parameters into a request, or refuses them before they reach the engine."""

import itertools
import random
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any

from tpu_serve.checkpoint.files.folder import Folder
from tpu_serve.config import EngineConfig
from tpu_serve.engine.generation_config import FILE, GenerationConfig
from tpu_serve.engine.grammar import Grammars
from tpu_serve.engine.images import ImageReader
from tpu_serve.engine.reasoning import REASONING_TAGS, ReasoningState, reasoning_state_after
from tpu_serve.engine.request import Request
from tpu_serve.engine.text.tokenizer import Tokenizer
from tpu_serve.errors import ConfigError, RequestError
from tpu_serve.sampling_params import SamplingParams

if TYPE_CHECKING:
    from tpu_serve.runner.plan import Plan

Prompt = str | Mapping[str, Any]


class Intake:
    """Any thread may use it, while the engine steps."""

    def __init__(self, folder: Folder, config: EngineConfig, plan: "Plan") -> None:
        vocab_size, max_model_len = plan.family.vocab_size, plan.cache_size.max_model_len
        self.images = ImageReader(plan.image_config, config, max_model_len)
        self.tokenizer = tokenizer = None if config.skip_tokenizer_init else Tokenizer(folder.path)
        self.vocab_size, self.max_model_len = vocab_size, max_model_len
        self._seeds, self._ids = random.Random(config.seed), itertools.count()
        self._reasoning_parser = config.reasoning_parser
        if config.reasoning_parser and not tokenizer:
            raise ConfigError("reasoning_parser needs the tokenizer, but skip_tokenizer_init is set")
        settings = plan.family.settings(folder.read_json("config.json"))
        generation = GenerationConfig(folder.read_json(FILE, required=False), settings, config, vocab_size, tokenizer)
        self.defaults, self.end_tokens = generation.defaults, generation.end_tokens
        self.max_tokens_cap = generation.max_tokens_cap  # only a server applies it
        self.grammars = Grammars(tokenizer, vocab_size, self.end_tokens) if tokenizer else None

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{purpose} needs the tokenizer, but skip_tokenizer_init is set")
        return self.tokenizer

    def request(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        *,
        tags: Collection[str] = (),
        may_think: bool | None = None,
    ) -> Request:
        """`tags` stay in the text even if they are special tokens, for a parser to find.

        Unless `may_think` says, a thought may come first if the prompt opens one or is a rendered chat.
        """
        if not isinstance(params, SamplingParams | None):
            raise RequestError(f"sampling parameters must be a SamplingParams, not a {type(params).__name__}")
        params = SamplingParams(**dict(params or self.defaults))  # a copy, which the caller's later edits cannot reach
        text, tokens, salt = self._read(prompt)
        tokens, images = self.images.expand(tokens, None if isinstance(prompt, str) else prompt.get("multi_modal_data"))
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
        if params.structured_outputs:
            self.require_tokenizer("structured output")
        self.check_tokens("stop_token_ids", params.stop_token_ids)
        self.check_tokens("logit_bias", params.logit_bias or ())

        thought, matcher, hidden = ReasoningState.NONE, None, frozenset[int]()
        if self.tokenizer and self._reasoning_parser and may_think is not False:
            thought = reasoning_state_after(tokens, self.tokenizer, self._reasoning_parser, is_chat=bool(may_think))
            tags = [*tags, *REASONING_TAGS]
        if self.grammars and params.structured_outputs:
            matcher = self.grammars.matcher(params.structured_outputs, thought)
        if self.tokenizer and params.skip_special_tokens:
            hidden = self.tokenizer.special_tokens - set(map(self.tokenizer.added_tokens.get, tags))
        return Request(
            id=str(next(self._ids)),
            text=text,
            prompt=list(map(int, tokens)),
            params=params,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            max_tokens=min(params.max_tokens or room, room),
            end_tokens=self.end_tokens,
            hidden_tokens=hidden,
            tokenizer=self.tokenizer,
            matcher=matcher,
            reasoning=thought,
            cache_salt=salt,
            images=images,
        )

    def _read(self, prompt: Prompt) -> tuple[str | None, list[int], bytes]:
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(fields, Mapping) or not fields:
            raise RequestError("a prompt must be a string, or a dict with 'prompt' or 'prompt_token_ids'")
        if unknown := fields.keys() - {"prompt", "prompt_token_ids", "cache_salt", "multi_modal_data"}:
            raise RequestError(f"a prompt cannot have {', '.join(sorted(map(repr, unknown)))}")
        text, tokens, salt = fields.get("prompt"), fields.get("prompt_token_ids"), fields.get("cache_salt") or ""
        if not isinstance(salt, str):
            raise RequestError(f"cache_salt must be a string, not a {type(salt).__name__}")
        if tokens is None:
            if not isinstance(text, str):
                raise RequestError(f"'prompt' must be a string, not a {type(text).__name__}")
            tokens = self.require_tokenizer("a text prompt").encode(text, self.max_model_len) if text else []
        if not isinstance(tokens, Iterable) or isinstance(tokens, str | bytes):
            raise RequestError("prompt_token_ids must be a list of integers")
        tokens = list(tokens)
        self.check_tokens("the prompt", tokens[: self.max_model_len])  # a longer one is refused for its length
        return text, tokens, salt.encode(errors="surrogatepass")

    def check_tokens(self, where: str, tokens: Iterable[Any]) -> None:
        """JAX would clamp an id that is out of range, and give wrong text without a word."""
        for token in tokens:
            if not isinstance(token, Integral) or isinstance(token, bool):
                raise RequestError(f"token ids must be integers, but {where} has a {type(token).__name__}")
            if not 0 <= int(token) < self.vocab_size:
                raise RequestError(
                    f"the token id {token} in {where} is out of range: the vocabulary is 0 to {self.vocab_size - 1}"
                )

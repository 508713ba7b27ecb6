"""Validates and tokenizes a prompt and its sampling parameters, and builds the `Request` that the engine runs."""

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
    """The engine's input processor. It owns the tokenizer, the image reader and the grammar compiler.

    Any thread may use it, even while the engine is running a step.
    """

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
        self.max_tokens_cap = generation.max_tokens_cap  # the server applies this cap; `LLM` does not
        self.grammars = Grammars(tokenizer, vocab_size, self.end_tokens) if tokenizer else None

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        """Returns the tokenizer. If none was loaded, raises an error saying that `purpose` needs one."""
        if self.tokenizer is None:
            raise RequestError(f"{purpose} needs the tokenizer, but skip_tokenizer_init is set")
        return self.tokenizer

    def request(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        *,
        tags: Collection[str] = (),
        may_reason: bool | None = None,
    ) -> Request:
        """Builds a request, or raises `RequestError` if the prompt or the parameters are invalid.

        `tags` are kept in the output text even if they are special tokens, so that a parser can find them.

        `may_reason` says whether the output may begin with reasoning. If it is None, that is allowed when the prompt
        ends inside an open reasoning tag or looks like a rendered chat.
        """
        if not isinstance(params, SamplingParams | None):
            raise RequestError(f"sampling parameters must be a SamplingParams, not a {type(params).__name__}")
        # The request gets a copy, so that later edits by the caller do not affect it.
        params = SamplingParams(**dict(params or self.defaults))
        text, tokens, salt = self._parse_prompt(prompt)
        tokens, images = self.images.expand(tokens, None if isinstance(prompt, str) else prompt.get("multi_modal_data"))
        max_output_len = self.max_model_len - len(tokens)
        if not tokens:
            raise RequestError("the prompt is empty")
        if max_output_len < 1:
            raise RequestError(
                f"the prompt is too long: it has {len(tokens)} tokens, and max_model_len ({self.max_model_len}) "
                "must hold them and at least one more"
            )
        if params.min_tokens > max_output_len:
            raise RequestError(f"min_tokens is {params.min_tokens}, but max_model_len leaves room for {max_output_len}")
        if params.stop:
            self.require_tokenizer("a stop string")
        if params.structured_outputs:
            self.require_tokenizer("structured output")
        self.check_tokens("stop_token_ids", params.stop_token_ids)
        self.check_tokens("logit_bias", params.logit_bias or ())

        reasoning, matcher, hidden_tokens = ReasoningState.NONE, None, frozenset[int]()
        if self.tokenizer and self._reasoning_parser and may_reason is not False:
            reasoning = reasoning_state_after(tokens, self.tokenizer, self._reasoning_parser, is_chat=bool(may_reason))
            tags = [*tags, *REASONING_TAGS]
        if self.grammars and params.structured_outputs:
            matcher = self.grammars.matcher(params.structured_outputs, reasoning)
        if self.tokenizer and params.skip_special_tokens:
            hidden_tokens = self.tokenizer.special_tokens - set(map(self.tokenizer.added_tokens.get, tags))
        return Request(
            id=str(next(self._ids)),
            text=text,
            prompt=list(map(int, tokens)),
            params=params,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            max_tokens=min(params.max_tokens or max_output_len, max_output_len),
            end_tokens=self.end_tokens,
            hidden_tokens=hidden_tokens,
            tokenizer=self.tokenizer,
            matcher=matcher,
            reasoning=reasoning,
            cache_salt=salt,
            images=images,
        )

    def _parse_prompt(self, prompt: Prompt) -> tuple[str | None, list[int], bytes]:
        """Returns a prompt's text (if it has one), its token ids and its cache salt."""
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
        # The rest of a longer prompt need not be checked, since it will be refused for its length.
        self.check_tokens("the prompt", tokens[: self.max_model_len])
        return text, tokens, salt.encode(errors="surrogatepass")

    def check_tokens(self, where: str, tokens: Iterable[Any]) -> None:
        """Refuses ids outside the vocabulary, which JAX would silently clamp. `where` names the list in the error."""
        for token in tokens:
            if not isinstance(token, Integral) or isinstance(token, bool):
                raise RequestError(f"token ids must be integers, but {where} has a {type(token).__name__}")
            if not 0 <= int(token) < self.vocab_size:
                raise RequestError(
                    f"the token id {token} in {where} is out of range: the vocabulary is 0 to {self.vocab_size - 1}"
                )

"""Reads generation_config.json. Each field is applied, refused by name, or logged as having no effect."""

import logging
from collections.abc import Mapping
from typing import Any

from tpu_serve.config import EngineConfig
from tpu_serve.engine.text.tokenizer import Tokenizer
from tpu_serve.errors import CheckpointError, ConfigError, RequestError, TpuServeError
from tpu_serve.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

FILE = "generation_config.json"

SAME_NAMES = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
# The fields that become default sampling parameters, and their names in SamplingParams.
DEFAULTS = {name: name for name in SAME_NAMES} | {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
# These change which tokens transformers generates, in ways that are not implemented here. Each is refused unless it is
# null or has one of the values that turn it off.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "typical_p", "guidance_scale"), (1,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), (0,)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "constraints", "begin_suppress_tokens"), ([],)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids"), ([],)),
    **dict.fromkeys(("top_h", "max_time", "dola_layers", "exponential_decay_length_penalty"), ()),
    "encoder_repetition_penalty": (1,),
    "min_length": (0, 1),  # it counts the prompt, which is never empty
    "sequence_bias": ([], {}),
    "watermarking_config": (),
}
# These fields are applied, but do not map directly to one sampling parameter.
READ_SEPARATELY = ("eos_token_id", "do_sample", "suppress_tokens")
# Most files have these, and none changes what transformers generates from one prompt, so the log leaves them out.
METADATA = (
    *("transformers_version", "_from_model_config", "_commit_hash"),
    *("bos_token_id", "pad_token_id", "use_cache", "output_attentions", "output_hidden_states"),
)


class GenerationConfig:
    """The model's default sampling parameters and its end-of-sequence tokens.

    `fields` is the content of generation_config.json, and `settings` holds the model's settings from config.json.
    """

    def __init__(
        self,
        fields: Mapping[str, Any],
        settings: Mapping[str, Any],
        config: EngineConfig,
        vocab_size: int,
        tokenizer: Tokenizer | None,
    ) -> None:
        fields = {name: value for name, value in fields.items() if value is not None}
        overrides = config.override_generation_config
        if unknown := overrides.keys() - DEFAULTS.keys():
            raise ConfigError(f"override_generation_config cannot set {min(unknown)}; it takes {', '.join(DEFAULTS)}")
        from_file = _sampling_fields(fields, vocab_size) if config.generation_config == "auto" else {}
        _sampling_params(from_file, FILE, CheckpointError)  # validated alone first, so that an error names the file
        renamed = {DEFAULTS[name]: value for name, value in overrides.items()}
        self.defaults = _sampling_params(from_file | renamed, "override_generation_config", ConfigError)
        if self.defaults.stop and not tokenizer:
            raise ConfigError(
                "stop_strings in the generation config need the tokenizer, but skip_tokenizer_init is set"
            )
        # As in vLLM, a server caps every request at the override. The file's own value is only a default.
        self.max_tokens_cap = self.defaults.max_tokens if overrides.get("max_new_tokens") is not None else None

        source, values = (FILE, fields) if fields.get("eos_token_id", []) != [] else ("config.json", settings)
        end_tokens = _token_ids(values, "eos_token_id", source, vocab_size)
        unused = sorted(fields.keys() - {*DEFAULTS, *UNSUPPORTED, *READ_SEPARATELY, *METADATA})
        if tokenizer and (end := tokenizer.pretrained.eos_token_id) is not None:
            if end < vocab_size:
                end_tokens.append(end)
            else:
                unused.append(f"the tokenizer's eos_token (the model has no token {end})")
        if any(token not in end_tokens for token in _as_list(settings.get("eos_token_id"))):
            unused.append(f"eos_token_id in config.json ({FILE} replaces it)")
        self.end_tokens = frozenset(end_tokens)
        if unused:
            logger.info("These generation settings of the model have no effect here: %s.", ", ".join(unused))


def _sampling_fields(fields: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """Returns the file's sampling parameters, under their names in SamplingParams."""
    if refused := [
        name for name, off_values in UNSUPPORTED.items() if name in fields and fields[name] not in off_values
    ]:
        raise CheckpointError(
            f"{FILE} sets {', '.join(refused)}, which tpu-serve does not support; to run without the file's sampling "
            "settings, set generation_config to 'vllm'"
        )
    values = {param: fields[name] for name, param in DEFAULTS.items() if name in fields}
    if not isinstance(do_sample := fields.get("do_sample", True), bool):
        raise CheckpointError(f"{FILE}: do_sample must be true or false, not {do_sample!r}")
    if not do_sample:
        logger.info("The default temperature is 0, because do_sample is false in %s.", FILE)
        values["temperature"] = 0.0
    if suppressed := _token_ids(fields, "suppress_tokens", FILE, vocab_size):
        values["logit_bias"] = dict.fromkeys(suppressed, -100.0)
    return values


def _sampling_params(values: Mapping[str, Any], source: str, error_type: type[TpuServeError]) -> SamplingParams:
    """Builds `SamplingParams`. An invalid value raises `error_type`, with `source` in the message."""
    given = {name: value for name, value in values.items() if value is not None}  # a null override unsets a default
    # The default max_tokens of 16 could be below min_tokens, so it is lifted.
    unbounded = {"max_tokens": None} if given.get("min_tokens") else {}
    try:
        return SamplingParams(**unbounded | given)
    except RequestError as error:
        raise error_type(f"{source}: {error}") from None


def _token_ids(values: Mapping[str, Any], name: str, source: str, vocab_size: int) -> list[int]:
    """Reads one id or a list of them. Some tools write whole numbers as floats."""
    tokens = _as_list(values.get(name))
    for token in tokens:
        if type(token) not in (int, float) or not 0 <= token < vocab_size or token != int(token):
            raise CheckpointError(f"{source}: {name} has {token!r}, but token ids are 0 to {vocab_size - 1}")
    return list(map(int, tokens))


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]

"""The engine's settings. Each is an argument of `LLM` and, unless it says otherwise, a flag of every command."""

import os
import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tpu_serve.errors import ConfigError
from tpu_serve.validation import Count, Integer, Real, reported_as

COORDINATOR_PORT = 29500
PARTITION_VARIABLE = "VLLM_PP_LAYER_PARTITION"


class SpeculativeConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    method: Literal["ngram"]
    num_speculative_tokens: Annotated[Count, Field(le=256)]
    prompt_lookup_min: Count | None = None
    prompt_lookup_max: Count | None = None

    @property
    def lookup_sizes(self) -> tuple[int, int]:
        """As in vLLM, either defaults to the other, and both to 5."""
        shortest = self.prompt_lookup_min or self.prompt_lookup_max or 5
        return shortest, self.prompt_lookup_max or shortest

    @model_validator(mode="after")
    def _check(self) -> Self:
        shortest, longest = self.lookup_sizes
        if shortest > longest:
            raise ValueError(f"prompt_lookup_min is {shortest}, which is more than prompt_lookup_max, {longest}")
        return self


class EngineConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The type of activations. auto is bfloat16; float32 is the exact mode."""
    quantization: Literal["int8", "fp8"] | None = None
    """Quantize a plain checkpoint's weights, and not its activations, while reading it."""
    quantize_activations: bool | None = None
    """Multiply 8-bit weights by 8-bit activations. Unset, the checkpoint and the chip decide."""
    kv_cache_dtype: Literal["auto", "bfloat16", "float32", "fp8", "fp8_e4m3"] = "auto"
    """The type of cached keys and values. auto follows dtype. fp8 is e4m3, with the checkpoint's scales or else 1."""
    kernels: Literal["auto", "pallas", "xla"] = "auto"
    """auto picks by device. On a CPU, pallas interprets the TPU kernels."""
    block_size: Count | None = None
    """Tokens in a page of the KV cache."""
    max_model_len: Annotated[Integer, Field(ge=2)] | None = None
    """The most tokens in a prompt and its output. Unset, the model's own, or what fits the KV cache."""
    max_num_seqs: Count | None = None
    """The most sequences that run at once. Unset, 256 on an accelerator and 64 on a CPU."""
    max_num_batched_tokens: Count | None = None
    """The most tokens in a step. Unset, 2048 on an accelerator and 256 on a CPU."""
    gpu_memory_utilization: Annotated[Real, Field(gt=0, le=1)] = 0.9
    """The share of an accelerator's memory to use."""
    kv_cache_memory_bytes: Count | None = None
    """The size of the KV cache on each device. It overrides gpu_memory_utilization."""
    enable_prefix_caching: bool = True
    """Reuse the keys and values of prefixes that were seen before."""
    async_scheduling: bool | None = None
    """Prepare each step while the devices run the one before. Unset, on a TPU or a GPU."""
    speculative_config: SpeculativeConfig | None = None
    """Draft tokens by prompt lookup, as {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 3}."""
    enable_return_routed_experts: bool = False
    """Report the experts that each token went through. Only `LLM` has it."""
    tensor_parallel_size: Count = 1
    """The number of devices to split each layer over."""
    enable_expert_parallel: bool = True
    """Spread whole experts over the devices, rather than a slice of each."""
    pipeline_parallel_size: Count = 1
    """The number of stages, each with its own layers and its own tensor_parallel_size devices."""
    pipeline_partition: Annotated[list[Count], Field(min_length=1)] | None = None
    """The layers in each stage, as 3,8,27,8. Unset, $VLLM_PP_LAYER_PARTITION, or an even split."""
    coordinator_address: str | None = None
    """Host 0's HOST:PORT. The next port is used too. Unset, $LWS_LEADER_ADDRESS:29500."""
    num_processes: Count = 1
    """The number of hosts. Unset, $LWS_GROUP_SIZE or 1."""
    process_id: Annotated[Integer, Field(ge=0)] | None = None
    """This host's number. Host 0 serves, and the others follow it. Unset, $LWS_WORKER_INDEX."""
    seed: Annotated[Integer, Field(ge=0)] | None = 0
    """Seeds the requests that bring no seed of their own. Unset, a server takes a random one."""
    skip_tokenizer_init: bool = False
    """Load no tokenizer: token ids in, token ids out."""
    revision: str | None = None
    """A branch, tag or commit of a model on the hub."""
    download_dir: str | None = None
    """Where to keep models from the hub. Unset, the hub's own cache."""
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    """dummy makes random weights from config.json alone."""
    generation_config: Literal["auto", "vllm"] = "auto"
    """auto takes the default sampling parameters from the model's generation_config.json; vllm keeps neutral ones."""
    override_generation_config: dict[str, Any] = {}
    """Replaces defaults from generation_config.json. On a server, max_new_tokens here caps every request."""
    reasoning_parser: Literal["deepseek_r1", "qwen3", "glm45"] | None = None
    """The model thinks in <think> tags. Structured outputs begin after them, and a server sets the thought apart."""
    limit_mm_per_prompt: dict[Literal["image", "video"], Annotated[Integer, Field(ge=0)]] = {}
    """The most images in a prompt, as {"image": 64}. Video is always refused."""
    mm_processor_kwargs: dict[Literal["min_pixels", "max_pixels"], Count] = {}
    """Images are scaled into this range of areas, as {"max_pixels": 1048576}. Unset, the model's own."""
    allowed_media_domains: list[str] = []
    """The hosts from which images may be fetched by URL. Unset, none."""
    use_tqdm_on_load: bool = True
    """Show a progress bar while loading."""

    @property
    def activation_dtype(self) -> str:
        return "bfloat16" if self.dtype == "auto" else self.dtype

    @property
    def cached_dtype(self) -> str:
        given = self.kv_cache_dtype
        return self.activation_dtype if given == "auto" else "float8_e4m3fn" if "fp8" in given else given

    @property
    def coordinator(self) -> tuple[str, int]:
        try:
            parts = urlsplit(f"//{self.coordinator_address}")
            port = COORDINATOR_PORT if parts.port is None else parts.port
            if parts.hostname and parts.netloc == self.coordinator_address and 0 < port < 65535:
                return parts.hostname.encode("idna").decode(), port
        except ValueError:
            pass
        raise ValueError(f"coordinator_address must be HOST:PORT, but is {self.coordinator_address!r}")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.pipeline_partition and len(self.pipeline_partition) != self.pipeline_parallel_size:
            stages, size = len(self.pipeline_partition), self.pipeline_parallel_size
            raise ValueError(f"pipeline_partition has {stages} stage(s), but pipeline_parallel_size is {size}")
        if self.enable_return_routed_experts and self.pipeline_parallel_size > 1:
            raise ValueError("enable_return_routed_experts does not work with pipeline stages")
        if self.num_processes > 1 and None in (self.coordinator_address, self.process_id):
            raise ValueError("with several processes, each needs coordinator_address and its own process_id")
        if self.coordinator_address is not None and self.coordinator and "num_processes" not in self.model_fields_set:
            raise ValueError("coordinator_address needs num_processes")
        if (self.process_id or 0) >= self.num_processes:
            raise ValueError(f"process_id is {self.process_id}, but num_processes is {self.num_processes}")
        return self


def engine_config(settings: dict[str, Any]) -> EngineConfig:
    """The settings that were given, completed from the environment."""
    implied: dict[str, Any] = {}
    variables = []

    def read(name: str, variable: str, parse: Any) -> None:
        if settings.get(name) is None and (text := os.environ.get(variable)):
            try:
                settings[name] = parse(text)
            except ValueError:
                raise ConfigError(f"{variable} is {text!r}, which is no valid {name}") from None
            variables.append(variable)

    settings = dict(settings)
    if isinstance(partition := settings.get("pipeline_partition"), list | tuple) and partition:
        implied["pipeline_parallel_size"] = len(partition)
    read("pipeline_partition", PARTITION_VARIABLE, parse_partition)
    read("num_processes", "LWS_GROUP_SIZE", int)
    if settings.get("num_processes", 1) != 1:
        read("process_id", "LWS_WORKER_INDEX", int)
        read("coordinator_address", "LWS_LEADER_ADDRESS", str)
    with reported_as(ConfigError, f"with {', '.join(variables)} from the environment" if variables else ""):
        return EngineConfig(**implied | settings)


def parse_partition(text: str) -> list[int]:
    if not re.fullmatch(r"\s*\d{1,6}(\s*,\s*\d{1,6})*\s*", text):
        raise ValueError(text)
    return [int(layers) for layers in text.split(",")]

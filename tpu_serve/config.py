"""The engine's settings, which correspond to vLLM's engine arguments."""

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
    """The settings of speculative decoding, which drafts tokens by n-gram lookup."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    method: Literal["ngram"]
    num_speculative_tokens: Annotated[Count, Field(le=256)]
    prompt_lookup_min: Count | None = None
    prompt_lookup_max: Count | None = None

    @property
    def lookup_sizes(self) -> tuple[int, int]:
        """The shortest and longest n-gram to look up. As in vLLM, each defaults to the other, or both to 5."""
        shortest = self.prompt_lookup_min or self.prompt_lookup_max or 5
        return shortest, self.prompt_lookup_max or shortest

    @model_validator(mode="after")
    def _check(self) -> Self:
        shortest, longest = self.lookup_sizes
        if shortest > longest:
            raise ValueError(f"prompt_lookup_min is {shortest}, which is more than prompt_lookup_max, {longest}")
        return self


class EngineConfig(BaseModel):
    """Each field is an argument of `LLM` and, unless it says otherwise, a flag. Its docstring is the --help text."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The data type of activations. auto means bfloat16; use float32 for exact results."""
    quantization: Literal["int8", "fp8"] | None = None
    """Quantize the weights of an unquantized checkpoint while loading it. Activations are not quantized."""
    quantize_activations: bool | None = None
    """Quantize activations to 8 bits for 8-bit weights (W8A8). Default: decided by the checkpoint and the device."""
    kv_cache_dtype: Literal["auto", "bfloat16", "float32", "fp8", "fp8_e4m3"] = "auto"
    """The data type of the KV cache. auto follows dtype. fp8 is e4m3, scaled as the checkpoint says or else by 1."""
    kernels: Literal["auto", "pallas", "xla"] = "auto"
    """Which kernels to run. auto chooses by device. On a CPU, pallas runs the TPU kernels in an interpreter."""
    block_size: Count | None = None
    """The number of tokens in a KV cache block. Default: chosen for the device."""
    max_model_len: Annotated[Integer, Field(ge=2)] | None = None
    """The maximum length of a prompt plus its output. Default: the model's limit, or as much as the KV cache holds."""
    max_num_seqs: Count | None = None
    """The maximum number of sequences that run at once. Default: 256 on an accelerator and 64 on a CPU."""
    max_num_batched_tokens: Count | None = None
    """The maximum number of tokens in one step. Default: 2048 on an accelerator and 256 on a CPU."""
    gpu_memory_utilization: Annotated[Real, Field(gt=0, le=1)] = 0.9
    """The fraction of each GPU's or TPU's memory to use. Default: 0.9."""
    kv_cache_memory_bytes: Count | None = None
    """The size of the KV cache on each device, in bytes. It overrides gpu_memory_utilization."""
    enable_prefix_caching: bool = True
    """Reuse the KV cache blocks of prompt prefixes that were computed before. Default: on."""
    async_scheduling: bool | None = None
    """Schedule the next step while the devices run the current one. Default: on for a TPU or a GPU."""
    speculative_config: SpeculativeConfig | None = None
    """Enable speculative decoding, such as {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 3}."""
    enable_return_routed_experts: bool = False
    """Return the experts that each token was routed to. This is an argument of `LLM` only, not a flag."""
    tensor_parallel_size: Count = 1
    """The number of devices to shard each layer over."""
    enable_expert_parallel: bool = True
    """Place whole experts on each device, instead of a shard of every expert. Default: on."""
    pipeline_parallel_size: Count = 1
    """The number of pipeline stages. Each has its own layers and its own tensor_parallel_size devices."""
    pipeline_partition: Annotated[list[Count], Field(min_length=1)] | None = None
    """The number of layers in each stage, such as 3,8,27,8. Default: $VLLM_PP_LAYER_PARTITION, or an even split."""
    coordinator_address: str | None = None
    """The HOST:PORT of host 0 in a multi-host group. PORT+1 is used too. Default: $LWS_LEADER_ADDRESS:29500."""
    num_processes: Count = 1
    """The number of hosts, each of which runs one process. Default: $LWS_GROUP_SIZE, or 1."""
    process_id: Annotated[Integer, Field(ge=0)] | None = None
    """This host's rank. Host 0 serves requests, and the others run its steps. Default: $LWS_WORKER_INDEX."""
    seed: Annotated[Integer, Field(ge=0)] | None = 0
    """The seed for requests that have no seed of their own. Default: random for a server, and otherwise 0."""
    skip_tokenizer_init: bool = False
    """Do not load a tokenizer. Prompts and outputs are then token ids only."""
    revision: str | None = None
    """The branch, tag or commit of a model on the Hugging Face hub."""
    download_dir: str | None = None
    """The folder to download models into. Default: the Hugging Face cache."""
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    """How to load the weights. dummy makes random weights, and needs only config.json."""
    generation_config: Literal["auto", "vllm"] = "auto"
    """The source of default sampling parameters: auto reads generation_config.json, and vllm uses neutral values."""
    override_generation_config: dict[str, Any] = {}
    """Override defaults from generation_config.json. On a server, max_new_tokens here also caps every request."""
    reasoning_parser: Literal["deepseek_r1", "qwen3", "glm45"] | None = None
    """The parser for reasoning in <think> tags. A server returns it separately, and structured outputs follow it."""
    limit_mm_per_prompt: dict[Literal["image", "video"], Annotated[Integer, Field(ge=0)]] = {}
    """The maximum number of images in a prompt. Default: {"image": 64}. Video is always refused."""
    mm_processor_kwargs: dict[Literal["min_pixels", "max_pixels"], Count] = {}
    """The range of areas to resize images into, such as {"max_pixels": 1048576}. Default: the model's own range."""
    allowed_media_domains: list[str] = []
    """The hosts from which images may be fetched by URL. Default: none."""
    use_tqdm_on_load: bool = True
    """Show a progress bar while loading the weights. Default: on."""

    @property
    def activation_dtype(self) -> str:
        """The name of the activations' dtype, with auto resolved."""
        return "bfloat16" if self.dtype == "auto" else self.dtype

    @property
    def cache_dtype(self) -> str:
        """The name of the KV cache's dtype, with auto and fp8 resolved."""
        given = self.kv_cache_dtype
        return self.activation_dtype if given == "auto" else "float8_e4m3fn" if "fp8" in given else given

    @property
    def coordinator(self) -> tuple[str, int]:
        """The host and port in `coordinator_address`. Raises `ValueError` if the address is malformed."""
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
    """Builds an `EngineConfig` from the given settings, filling in missing ones from environment variables."""
    implied: dict[str, Any] = {}
    variables_used = []

    def read_variable(name: str, variable: str, parse: Any) -> None:
        if settings.get(name) is None and (text := os.environ.get(variable)):
            try:
                settings[name] = parse(text)
            except ValueError:
                raise ConfigError(f"{variable} is {text!r}, which is not a valid {name}") from None
            variables_used.append(variable)

    settings = dict(settings)
    if isinstance(partition := settings.get("pipeline_partition"), list | tuple) and partition:
        implied["pipeline_parallel_size"] = len(partition)
    read_variable("pipeline_partition", PARTITION_VARIABLE, parse_partition)
    read_variable("num_processes", "LWS_GROUP_SIZE", int)
    if settings.get("num_processes", 1) != 1:
        read_variable("process_id", "LWS_WORKER_INDEX", int)
        read_variable("coordinator_address", "LWS_LEADER_ADDRESS", str)
    with reported_as(ConfigError, f"with {', '.join(variables_used)} from the environment" if variables_used else ""):
        return EngineConfig(**implied | settings)


def parse_partition(text: str) -> list[int]:
    """Parses a comma-separated list of layer counts, such as 3,8,27,8."""
    if not re.fullmatch(r"\s*\d{1,6}(\s*,\s*\d{1,6})*\s*", text):
        raise ValueError(text)
    return [int(layers) for layers in text.split(",")]

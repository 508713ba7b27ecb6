"""The engine's settings. Each is an argument of `LLM` and a flag of every command."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from tpu_serve.validation import Count, Integer, Real


class EngineConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The type of activations. auto is bfloat16; float32 is the exact mode."""
    quantization: Literal["int8", "fp8"] | None = None
    """Quantize a plain checkpoint while loading it."""
    quantize_activations: bool | None = None
    """Multiply 8-bit weights by 8-bit activations. Unset, the checkpoint and the chip decide."""
    kv_cache_dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The type of cached keys and values. auto follows dtype."""
    kernels: Literal["auto", "pallas", "xla"] = "auto"
    """auto picks by device. On a CPU, pallas interprets the TPU kernels."""
    block_size: Count | None = None
    """Tokens in a page of the KV cache."""
    max_model_len: Annotated[Integer, Field(ge=2)] | None = None
    """The most tokens in a prompt and its output. Unset, the model's own, or what fits the KV cache."""
    max_num_seqs: Count | None = None
    """The most sequences in a step. Unset, 256 on an accelerator and 64 on a CPU."""
    max_num_batched_tokens: Count | None = None
    """The most tokens in a step. Unset, 2048 on an accelerator and 256 on a CPU."""
    gpu_memory_utilization: Annotated[Real, Field(gt=0, le=1)] = 0.9
    """The share of an accelerator's memory to use."""
    kv_cache_memory_bytes: Count | None = None
    """The size of the KV cache on each device. It overrides gpu_memory_utilization."""
    enable_prefix_caching: bool = True
    """Reuse the keys and values of prefixes that were seen before."""
    tensor_parallel_size: Count = 1
    """The number of devices to split the model over."""
    enable_expert_parallel: bool = True
    """Spread whole experts over the devices, rather than a slice of each."""
    seed: Annotated[Integer, Field(ge=0)] | None = 0
    """Seeds the requests that bring no seed of their own."""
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
    """Replaces default sampling parameters, under their names in generation_config.json."""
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

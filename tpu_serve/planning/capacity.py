"""Turns the settings into sizes: each stage's layers, the limits of a step, and the blocks of the KV cache."""

from itertools import accumulate, pairwise

from tpu_serve.backends.backend import Backend
from tpu_serve.config import EngineConfig
from tpu_serve.errors import ConfigError
from tpu_serve.ops.caches import CacheSize
from tpu_serve.runner.plan import StepLimits

TPU_BLOCK_SIZE, BLOCK_SIZE = 128, 16  # on a TPU each block is a DMA, and smaller ones would waste its bandwidth


def stage_layers(config: EngineConfig, layers: int) -> list[range]:
    stages, given = config.pipeline_parallel_size, config.pipeline_partition
    if given and sum(given) != layers:
        raise ConfigError(f"pipeline_partition {given} adds up to {sum(given)}, but the model has {layers} layers")
    if stages > layers:
        raise ConfigError(f"pipeline_parallel_size is {stages}, but the model has only {layers} layers")
    ends = list(accumulate(given or even_partition(layers, stages), initial=0))
    return [range(*pair) for pair in pairwise(ends)]


def even_partition(layers: int, stages: int) -> list[int]:
    """Splits the layers evenly. As in vLLM, the remainder goes to the stages before the last, which has the LM head."""
    each, left = divmod(layers, stages)
    return [each + (stages - 1 - left <= stage < stages - 1) for stage in range(stages)]


def step_limits(config: EngineConfig, backend: Backend) -> StepLimits:
    on_cpu = backend.platform == "cpu"
    tokens = config.max_num_batched_tokens or (256 if on_cpu else 2048)
    sequences = min(config.max_num_seqs or (64 if on_cpu else 256), tokens)
    return StepLimits(
        sequences=sequences,
        step_sequences=-(-sequences // config.pipeline_parallel_size),
        buckets=(*(size for size in backend.bucket_sizes if size < tokens), tokens),
        logit_rows=16 if on_cpu else 256,
        draft_tokens=config.speculative_config.num_speculative_tokens if config.speculative_config else 0,
    )


def cache_size(config: EngineConfig, backend: Backend, limits: StepLimits, model_len: int, tokens: int) -> CacheSize:
    """Sizes the caches, given memory for `tokens`.

    The result holds at least one sequence of `max_model_len`. If that exceeds `tokens`, the plan does not fit.
    """
    if config.max_model_len and config.max_model_len > model_len:
        raise ConfigError(f"max_model_len is {config.max_model_len}, but the model has only {model_len} positions")
    wanted = config.max_model_len or max(min(model_len, tokens), 2)
    block_size = _block_size(config, backend, wanted)
    blocks = max(tokens // block_size, -(-(config.max_model_len or 2) // block_size))
    max_model_len = min(wanted, blocks * block_size)
    useful_blocks = limits.sequences * -(-max_model_len // block_size)
    return CacheSize(block_size, min(blocks, useful_blocks), max_model_len, limits.sequences)


def _block_size(config: EngineConfig, backend: Backend, max_model_len: int) -> int:
    given, minimum = config.block_size, backend.min_block_size(config.cache_dtype)
    default = TPU_BLOCK_SIZE if backend.platform == "tpu" else max(minimum or 0, BLOCK_SIZE)
    while default * backend.max_blocks_per_sequence < max_model_len:
        default *= 2
    if given and minimum and (given < minimum or given.bit_count() > 1):
        raise ConfigError(f"block_size must be a power of two from {minimum} here; {default} would do")
    if given and given * backend.max_blocks_per_sequence < max_model_len:
        raise ConfigError(
            f"with block_size {given}, the block table of one sequence of {max_model_len} tokens does not fit a TPU's "
            f"SMEM; {default} would do"
        )
    return given or default

"""How much a step and the KV cache hold, from the settings and the memory that the weights leave."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from tpu_serve.backends.backend import Backend
from tpu_serve.config import EngineConfig
from tpu_serve.devices.chips import SMEM_BYTES
from tpu_serve.errors import ConfigError
from tpu_serve.ops.pool import least_page_size

PAGE_TABLE_ENTRIES = SMEM_BYTES // 2 // 4  # half of a TPU's scalar memory; the kernels' other lists lie there too


@dataclass(frozen=True)
class StepLimits:
    sequences: int  # that run at once, over all the steps in flight
    step_sequences: int
    buckets: tuple[int, ...]  # the lengths that the token axis is padded to, a program each
    logit_rows: int  # computed at once
    draft_tokens: int  # the most that follow a sequence's own in a step

    @property
    def tokens(self) -> int:
        return self.buckets[-1]

    @property
    def draws(self) -> int:
        """The most tokens that a step samples."""
        return min(self.step_sequences * (1 + self.draft_tokens), self.tokens)

    @property
    def draw_chunks(self) -> tuple[int, ...]:
        """The numbers of rows that are sampled at once, a program each."""
        return tuple(sorted({min(self.logit_rows // share, self.draws) for share in (16, 4, 1)}))


@dataclass(frozen=True)
class CacheSize:
    block_size: int
    num_blocks: int
    max_model_len: int

    @property
    def tokens(self) -> int:
        return self.num_blocks * self.block_size

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.max_model_len // self.block_size)


def step_limits(config: EngineConfig, backend: Backend) -> StepLimits:
    on_cpu = backend.platform == "cpu"
    tokens = config.max_num_batched_tokens or (256 if on_cpu else 2048)
    sequences = min(config.max_num_seqs or (64 if on_cpu else 256), tokens)
    # The CPU's kernels skip padding row by row, so there fewer programs are worth more than tighter buckets.
    sizes = [4**i for i in range(16)] if on_cpu and backend.kernels != "pallas" else [16 * 2**i for i in range(28)]
    if backend.platform == "gpu":  # where a grid grows with the bucket until it has a program for every expert
        sizes[0] = 2  # of one row's write, XLA makes an update that it believes to need a second pool
    buckets = (*(size for size in sizes if size < tokens), tokens)
    step_sequences = -(-sequences // config.pipeline_parallel_size)
    draft_tokens = config.speculative_config.num_speculative_tokens if config.speculative_config else 0
    return StepLimits(sequences, step_sequences, buckets, 16 if on_cpu else 256, draft_tokens)


def stage_layers(config: EngineConfig, layers: int) -> list[range]:
    stages, given = config.pipeline_parallel_size, config.pipeline_partition
    if given and sum(given) != layers:
        raise ConfigError(f"pipeline_partition {given} adds up to {sum(given)}, but the model has {layers} layers")
    if stages > layers:
        raise ConfigError(f"pipeline_parallel_size is {stages}, but the model has only {layers} layers")
    ends = list(accumulate(given or even_partition(layers, stages), initial=0))
    return [range(*pair) for pair in pairwise(ends)]


def even_partition(layers: int, stages: int) -> list[int]:
    """As in vLLM, what is left over goes to the stages before the last, which has the head."""
    each, left = divmod(layers, stages)
    return [each + (stages - 1 - left <= stage < stages - 1) for stage in range(stages)]


def plan_paging(config: EngineConfig, backend: Backend, limits: StepLimits, model_len: int, room: int) -> CacheSize:
    """The pool for `room` tokens. If that is too little, it is the least that would do."""
    if config.max_model_len and config.max_model_len > model_len:
        raise ConfigError(f"max_model_len is {config.max_model_len}, but the model has only {model_len} positions")
    wanted = config.max_model_len or max(min(model_len, room), 2)
    page_size = _page_size(config, backend, limits.step_sequences, wanted)
    pages = max(room // page_size, -(-(config.max_model_len or 2) // page_size))
    max_model_len = min(wanted, pages * page_size)
    return CacheSize(page_size, min(pages, limits.sequences * -(-max_model_len // page_size)), max_model_len)


def _page_size(config: EngineConfig, backend: Backend, sequences: int, max_model_len: int) -> int:
    given, least = config.block_size, least_page_size(config.cached_dtype, backend)

    def fits(size: int) -> bool:
        return backend.platform != "tpu" or sequences * -(-max_model_len // size) <= PAGE_TABLE_ENTRIES

    smallest = 128 if backend.platform == "tpu" else max(least or 0, 16)  # small pages waste a DMA's bandwidth
    best = next((size for size in (smallest << i for i in range(16)) if fits(size)), None)
    if best is None:
        raise ConfigError(f"the page tables of {sequences} sequences do not fit a TPU's SMEM; lower max_num_seqs")
    if given and least and (given < least or given.bit_count() > 1):
        raise ConfigError(f"block_size must be a power of two from {least} here; {best} would do")
    if given and not fits(given):
        raise ConfigError(
            f"with block_size {given}, the page tables of {sequences} sequences of {max_model_len} tokens do not fit "
            f"a TPU's SMEM; {best} would do"
        )
    return given or best

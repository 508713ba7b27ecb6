"""How much a step and the KV cache hold, from the settings and the memory that the weights leave."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from tpu_serve.chips import SMEM_BYTES
from tpu_serve.config import EngineConfig
from tpu_serve.errors import ConfigError
from tpu_serve.ops.attention import page_size_multiple
from tpu_serve.ops.backend import Backend

PAGE_TABLE_ENTRIES = SMEM_BYTES // 2 // 4  # half of a TPU's scalar memory; the kernels' other lists lie there too


@dataclass(frozen=True)
class StepLimits:
    sequences: int  # that run at once, over all the steps in flight
    step_sequences: int
    buckets: tuple[int, ...]  # the lengths that the token axis is padded to, a program each
    logit_rows: int  # computed at once

    @property
    def tokens(self) -> int:
        return self.buckets[-1]


@dataclass(frozen=True)
class Paging:
    page_size: int
    pages: int
    max_model_len: int

    @property
    def tokens(self) -> int:
        return self.pages * self.page_size

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.max_model_len // self.page_size)


def step_limits(config: EngineConfig, backend: Backend) -> StepLimits:
    on_cpu = backend.platform == "cpu"
    tokens = config.max_num_batched_tokens or (256 if on_cpu else 2048)
    sequences = min(config.max_num_seqs or (64 if on_cpu else 256), tokens)
    # The CPU's kernels skip padding row by row, so there fewer programs are worth more than tighter buckets.
    sizes = [4**i for i in range(16)] if on_cpu and backend.kernels != "pallas" else [16 * 2**i for i in range(28)]
    buckets = (*(size for size in sizes if size < tokens), tokens)
    return StepLimits(sequences, -(-sequences // config.pipeline_parallel_size), buckets, 16 if on_cpu else 256)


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


def plan_paging(config: EngineConfig, backend: Backend, limits: StepLimits, model_len: int, room: int) -> Paging:
    """The pool for `room` tokens. If that is too little, it is the least that would do."""
    if config.max_model_len and config.max_model_len > model_len:
        raise ConfigError(f"max_model_len is {config.max_model_len}, but the model has only {model_len} positions")
    wanted = config.max_model_len or max(min(model_len, room), 2)
    page_size = _page_size(config.block_size, backend, limits.step_sequences, wanted)
    pages = max(room // page_size, -(-(config.max_model_len or 2) // page_size))
    max_model_len = min(wanted, pages * page_size)
    return Paging(page_size, min(pages, limits.sequences * -(-max_model_len // page_size)), max_model_len)


def _page_size(given: int | None, backend: Backend, sequences: int, max_model_len: int) -> int:
    def fits(size: int) -> bool:
        return backend.platform != "tpu" or sequences * -(-max_model_len // size) <= PAGE_TABLE_ENTRIES

    smallest = 64 if backend.platform == "tpu" else 16  # a page is one DMA, and small ones waste bandwidth
    best = next((size for size in (smallest << i for i in range(16)) if fits(size)), None)
    if best is None:
        raise ConfigError(f"the page tables of {sequences} sequences do not fit a TPU's SMEM; lower max_num_seqs")
    if given and given % page_size_multiple(backend):
        raise ConfigError(f"block_size must be a multiple of {page_size_multiple(backend)} here; {best} would do")
    if given and not fits(given):
        raise ConfigError(
            f"with block_size {given}, the page tables of {sequences} sequences of {max_model_len} tokens do not fit "
            f"a TPU's SMEM; {best} would do"
        )
    return given or best

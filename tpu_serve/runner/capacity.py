"""How much a step and the KV cache hold, from the settings and the memory that the weights leave."""

from dataclasses import dataclass

from tpu_serve.chips import SMEM_BYTES
from tpu_serve.config import EngineConfig
from tpu_serve.errors import ConfigError
from tpu_serve.ops.attention import page_size_multiple
from tpu_serve.ops.backend import Backend

PAGE_TABLE_ENTRIES = SMEM_BYTES // 2 // 4  # half of a TPU's scalar memory; the kernels' other lists lie there too


@dataclass(frozen=True)
class StepLimits:
    sequences: int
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
    def pages_per_sequence(self) -> int:
        return -(-self.max_model_len // self.page_size)


def step_limits(config: EngineConfig, backend: Backend) -> StepLimits:
    on_cpu = backend.platform == "cpu"
    tokens = config.max_num_batched_tokens or (256 if on_cpu else 2048)
    sequences = min(config.max_num_seqs or (64 if on_cpu else 256), tokens)
    # The CPU's kernels skip padding row by row, so there fewer programs are worth more than tighter buckets.
    sizes = [4**i for i in range(16)] if on_cpu and backend.kernels != "pallas" else [16 * 2**i for i in range(28)]
    return StepLimits(sequences, (*(size for size in sizes if size < tokens), tokens), 16 if on_cpu else 256)


def plan_paging(
    config: EngineConfig, backend: Backend, sequences: int, model_len: int, budget: int, token_bytes: int
) -> Paging:
    """Fits the pool into `budget` bytes a device."""
    if config.max_model_len and config.max_model_len > model_len:
        raise ConfigError(f"max_model_len is {config.max_model_len}, but the model has only {model_len} positions")
    room = budget // token_bytes
    wanted = config.max_model_len or min(model_len, room)
    page_size = _page_size(config.block_size, backend, sequences, wanted)
    room -= room % page_size
    if room < (config.max_model_len or 2):
        needed = -(-(config.max_model_len or 2) // page_size) * page_size * token_bytes
        cure = f"lower max_model_len to {room}, or " if room > 1 else ""
        raise ConfigError(
            f"one sequence needs {needed} bytes of KV cache on each device, but there are {budget}; "
            f"{cure}raise kv_cache_memory_bytes"
        )
    max_model_len = min(wanted, room)
    return Paging(page_size, min(room // page_size, sequences * -(-max_model_len // page_size)), max_model_len)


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

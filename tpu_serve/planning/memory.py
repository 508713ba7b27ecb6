"""A device's memory: how much a plan may use, what a stage takes, and how many tokens of KV cache the rest holds."""

from dataclasses import dataclass, replace
from typing import Any

from tpu_serve.backends.backend import Backend
from tpu_serve.config import EngineConfig
from tpu_serve.devices.hardware import Hardware
from tpu_serve.layers.decoder import BlockTables, Caches, Decoder
from tpu_serve.operands.ragged import round_up
from tpu_serve.operands.weight import weights_in
from tpu_serve.ops.caches import CacheSize
from tpu_serve.ops.operation import Workload
from tpu_serve.runner.plan import Stage, StepLimits
from tpu_serve.sharding.mesh import bytes_per_device, local_shards, sharded

CPU_CACHE_BYTES = 10**9
FIXED_SCRATCH_BYTES = 2**26  # for work lists, indexes and the compiler's rounding, whatever the model's size


@dataclass(frozen=True)
class Memory:
    """The bytes on one device. Its fields are public."""

    weights: int
    kv_cache: int
    buffers: int  # block tables, penalties, grammar masks and image embeddings
    scratch: int

    @classmethod
    def of(cls, stage: Stage) -> "Memory":
        weights, kv_cache, buffers = map(bytes_per_device, (stage.weights, stage.state.caches, stage.state.buffers))
        return cls(weights, kv_cache, buffers, stage.scratch_bytes)

    @property
    def total(self) -> int:
        return self.weights + self.kv_cache + self.buffers + self.scratch


def fullest(stages: list[Memory]) -> Memory:
    return max(stages, key=lambda memory: memory.total)


def format_bytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 10**8 else f"{size / 1e6:.1f} MB" if size >= 10**6 else f"{size} B"


def step_scratch_bytes(weights: Decoder, limits: StepLimits, backend: Backend, config: EngineConfig) -> int:
    """Returns an upper estimate of the largest step's temporaries. `plan --compile` shows the compiler's figure."""
    local = local_shards(weights)
    cost = local.cost(Workload(limits.tokens, limits.logit_rows), backend, config)
    return int(cost.scratch_bytes) + backend.workspace_bytes(weights_in((local.stack, local.head)))


def usable_bytes(config: EngineConfig, hardware: Hardware) -> int | None:
    """Returns how much of each device a plan may use, or None on a CPU, where there is no such limit."""
    requested = _requested_bytes(config, hardware)
    return min(requested, hardware.limit.bytes) if requested and hardware.limit else requested


def why_less_is_usable(config: EngineConfig, hardware: Hardware) -> str | None:
    """Returns the cause, if a device has markedly less memory available than the settings ask for."""
    requested, limit = _requested_bytes(config, hardware), hardware.limit
    return limit.cause if requested and limit and limit.bytes < 0.99 * requested else None


def _requested_bytes(config: EngineConfig, hardware: Hardware) -> int | None:
    if hardware.memory is None or config.kv_cache_memory_bytes:
        return hardware.memory
    return int(hardware.memory * config.gpu_memory_utilization)


def cache_budget(stage: Stage, config: EngineConfig, hardware: Hardware) -> int:
    """Returns the bytes for the caches on each of a stage's devices. A negative result is the shortfall."""
    usable, requested = usable_bytes(config, hardware), config.kv_cache_memory_bytes
    if usable is None:
        return requested or CPU_CACHE_BYTES // (config.tensor_parallel_size * config.pipeline_parallel_size)
    free = usable - bytes_per_device((stage.weights, stage.state.buffers)) - stage.scratch_bytes
    return free if not requested else requested if requested <= free else free - requested


def cacheable_tokens(stage: Stage, sequences: int, config: EngineConfig, hardware: Hardware, backend: Backend) -> int:
    """Returns how many tokens a stage's budget holds, over all its kinds of cache together."""
    sizes = (CacheSize(block_size=1, num_blocks=n, max_model_len=1, max_sequences=sequences) for n in (0, 1))
    empty, one_token = (bytes_per_device(_caches(stage, size, config, backend)) for size in sizes)
    return (cache_budget(stage, config, hardware) - empty) // max(one_token - empty, 1)


def with_caches(stage: Stage, size: CacheSize, config: EngineConfig, backend: Backend) -> Stage:
    """Returns the stage with an array and a block table for each kind of cache that its layers declare."""
    caches = _caches(stage, size, config, backend)
    tables: Any = BlockTables()
    for spec in caches:
        entries = round_up(spec.table_entries(size), backend.block_table_alignment)
        tables[spec] = sharded(stage.mesh, (size.max_sequences, 1, entries), "int32")
    return replace(stage, state=stage.state._replace(caches=caches, block_tables=tables))


def _caches(stage: Stage, size: CacheSize, config: EngineConfig, backend: Backend) -> Caches:
    return Caches(
        (spec, spec.abstract(stage.mesh, layers, size, config.cache_dtype, backend))
        for spec, layers in stage.weights.cache_layers.items()
    )

"""How much of a device's memory a plan may use, and how much of that is left for the KV cache."""

from tpu_serve.config import EngineConfig
from tpu_serve.devices.hardware import Hardware
from tpu_serve.runner.plan import Stage
from tpu_serve.sharding.mesh import bytes_per_device

CPU_POOL_BYTES = 10**9


def usable_bytes(config: EngineConfig, hardware: Hardware) -> int | None:
    asked = _asked_bytes(config, hardware)
    return min(asked, hardware.limit.bytes) if asked and hardware.limit else asked


def scarcity(config: EngineConfig, hardware: Hardware) -> str | None:
    """Why a device gives markedly less than the settings ask."""
    asked, limit = _asked_bytes(config, hardware), hardware.limit
    return limit.cause if asked and limit and limit.bytes < 0.99 * asked else None


def _asked_bytes(config: EngineConfig, hardware: Hardware) -> int | None:
    if hardware.memory is None or config.kv_cache_memory_bytes:
        return hardware.memory
    return int(hardware.memory * config.gpu_memory_utilization)


def pool_budget(config: EngineConfig, hardware: Hardware, stage: Stage) -> int:
    """The bytes for the pool on each of a stage's devices. If the memory cannot give them, minus what it lacks."""
    usable, asked = usable_bytes(config, hardware), config.kv_cache_memory_bytes
    if usable is None:
        return asked or CPU_POOL_BYTES // (config.tensor_parallel_size * config.pipeline_parallel_size)
    free = usable - bytes_per_device((stage.weights, stage.state.sampler, stage.state.features)) - stage.scratch_bytes
    return free if not asked else asked if asked <= free else free - asked

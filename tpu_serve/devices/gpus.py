"""NVIDIA GPUs as they are found: their kind, and how much of their memory can be had."""

import ctypes
import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import entry_points
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tpu_serve.config import EngineConfig
from tpu_serve.devices.attached import DEVICE_FILES, has_nvidia_gpu
from tpu_serve.devices.cards import CARDS, KIB, Card
from tpu_serve.errors import ConfigError

logger = logging.getLogger(__name__)

DRIVER = "libcuda.so.1"
FRACTION, OLD_FRACTION = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
PREALLOCATE, ALLOCATOR = "XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_ALLOCATOR"
ASYNC_DISPATCH = "PJRT_GPU_ENABLE_ASYNC_DISPATCH"
RESERVE = 2**30  # for what lies outside JAX's allocator: kernels' code, CUDA graphs and NCCL's buffers


class Limit(NamedTuple):
    """The most that a plan may put on a device, whatever its settings ask."""

    bytes: int
    cause: str


class _Reading(NamedTuple):
    free: int
    total: int


def card_of(device: Any) -> Card | None:
    major, dot, minor = getattr(device, "compute_capability", "").partition(".")
    if not dot:  # it is not NVIDIA's
        return None
    shared = getattr(device, "shared_memory_per_block_optin", 99 * KIB)
    own = Card(device.device_kind, (int(major), int(minor)), device.core_count, shared)
    return next((card for card in CARDS.values() if card.name == own.name), own)


@contextmanager
def opening_gpus(config: EngineConfig, count: int) -> Iterator[None]:
    """Around the start of JAX's back ends, which read their settings once. The user's own variables stand."""
    platforms = _chosen_platforms()
    wants_gpu = {"cuda", "gpu"} & set(platforms)
    wanted = _variables(config, count) if has_plugin() and (wants_gpu or not platforms) else {}
    ours = {name: value for name, value in wanted.items() if not os.environ.get(name)}

    def is_news(record: logging.LogRecord) -> bool:
        return "CUDA-enabled jaxlib is not installed" not in record.getMessage()  # ours names the cure

    bridge = logging.getLogger("jax._src.xla_bridge")
    bridge.addFilter(is_news)
    os.environ.update(ours)
    try:
        yield
    except (RuntimeError, AssertionError) as error:  # JAX asserts, if it has passed over every chosen platform
        if not wants_gpu or (isinstance(error, RuntimeError) and has_plugin()):
            raise
        raise ConfigError(f"JAX_PLATFORMS asks for a GPU, but {_why_unused()}") from None
    finally:
        bridge.removeFilter(is_news)
        for name in ours:
            del os.environ[name]
    if not platforms and jax.default_backend() == "cpu" and has_nvidia_gpu(DEVICE_FILES):
        _say_once(_why_unused())


def _variables(config: EngineConfig, count: int) -> dict[str, str]:
    variables = {}
    if not os.environ.get(OLD_FRACTION):  # JAX refuses both
        visible = jax.config.values["jax_cuda_visible_devices"]
        ordinals = range(count) if visible == "all" else sorted(map(int, visible.split(",")))[:count]
        shares = [(free - RESERVE) / total for free, total in filter(None, map(_read_memory, ordinals))]
        asked = 1 if config.kv_cache_memory_bytes else config.gpu_memory_utilization
        variables[FRACTION] = str(max(min([asked, *shares]), 0.001))
    if config.kv_cache_memory_bytes:  # the rest of the card is left alone; the default allocator would grow by doubling
        variables |= {PREALLOCATE: "false", ALLOCATOR: "cuda_async"}
    if config.pipeline_parallel_size > 1 or config.async_scheduling is not False:  # or sampling holds the host
        variables[ASYNC_DISPATCH] = "1"
    return variables


def gpu_memory(devices: Sequence[Any]) -> tuple[int, Limit]:
    """The size of the smallest of these devices, and the tightest limit on any."""
    totals, allowed, spare, held = [], math.inf, math.inf, 0
    for device in devices:
        stats, reading = device.memory_stats() or {}, _read_memory(device.local_hardware_id)
        if stats.get("bytes_limit") == 0:  # which is how CUDA's own allocator says that it has none
            del stats["bytes_limit"]
        if not reading and "bytes_limit" not in stats:
            raise ConfigError(f"the memory of {device.device_kind} cannot be read; unset {ALLOCATOR}")
        totals.append(reading.total if reading else stats["bytes_limit"])
        in_use = stats.get("bytes_in_use", 0)
        allowed, held = min(allowed, stats.get("bytes_limit", math.inf) - in_use), max(held, in_use)
        if reading and ("pool_bytes" in stats or "bytes_limit" not in stats):  # else JAX may hold what seems taken
            spare = min(spare, stats.get("pool_bytes", in_use) - in_use + max(reading.free - RESERVE, 0))
    if held > RESERVE:
        cause = "this process holds other arrays there"
    elif spare < allowed + RESERVE / 8:
        cause = "other programs and CUDA itself hold the rest"
    else:
        cause = f"JAX was started with a limit, which {OLD_FRACTION if os.environ.get(OLD_FRACTION) else FRACTION} sets"
    return min(totals), Limit(int(min(allowed, spare)), cause)


def return_freed_memory(device: Any) -> None:
    """CUDA's own allocator gives freed memory back only when something next waits for the device."""
    jnp.zeros((), device=device).block_until_ready()


def has_plugin() -> bool:
    return any("cuda" in plugin.name for plugin in entry_points(group="jax_plugins"))


def _chosen_platforms() -> list[str]:
    return [name for name in (jax.config.values["jax_platforms"] or "").split(",") if name]


def _why_unused() -> str:
    if has_plugin():
        return "JAX finds no GPU that it can open; see CUDA_VISIBLE_DEVICES, and that the driver is 580 or later"
    return 'tpu-serve was installed without CUDA; pip install ".[cuda]" adds it'


@cache
def _say_once(cause: str) -> None:
    logger.warning("This machine appears to have an NVIDIA GPU, but the model runs on the CPU, as %s.", cause)


def _read_memory(ordinal: int) -> _Reading | None:
    """From the driver itself: JAX knows only its own share, and NVML numbers the devices otherwise."""
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError:
        return None
    device, context, free, total = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), ordinal):
        return None
    if driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
        return None
    driver.cuCtxPushCurrent_v2(context)
    failed = driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    driver.cuDevicePrimaryCtxRelease_v2(device)
    return None if failed else _Reading(free.value, total.value)

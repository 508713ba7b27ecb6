"""Configures JAX's GPU allocator, identifies the NVIDIA GPUs that JAX opens, and measures their available memory."""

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
from tpu_serve.devices.attached import has_nvidia_gpu
from tpu_serve.devices.cards import CARDS, KIB, Card
from tpu_serve.errors import ConfigError

logger = logging.getLogger(__name__)

DRIVER = "libcuda.so.1"
FRACTION, OLD_FRACTION = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
PREALLOCATE, ALLOCATOR = "XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_ALLOCATOR"
ASYNC_DISPATCH = "PJRT_GPU_ENABLE_ASYNC_DISPATCH"
# Bytes left free for what JAX's allocator does not manage: kernel code, CUDA graphs and NCCL's buffers.
RESERVE = 2**30


class Limit(NamedTuple):
    """The maximum memory that a plan may use on a device, whatever the settings ask for."""

    bytes: int
    cause: str  # why no more is available, as a clause for messages


class _MemoryInfo(NamedTuple):
    free: int
    total: int


def card_of(device: Any) -> Card | None:
    """Returns the specification of a JAX device, or None if it is not an NVIDIA GPU."""
    major, dot, minor = getattr(device, "compute_capability", "").partition(".")
    if not dot:
        return None
    shared = getattr(device, "shared_memory_per_block_optin", 99 * KIB)
    reported = Card(device.device_kind, (int(major), int(minor)), device.core_count, shared)
    return next((card for card in CARDS.values() if card.name == reported.name), reported)


@contextmanager
def opening_gpus(config: EngineConfig, count: int) -> Iterator[None]:
    """Sets XLA's environment variables while JAX starts its back ends, which read them only once.

    `count` is the number of GPUs that will be used. Variables that the user has set are left alone. If there is a GPU
    that JAX does not use, this explains why: with an error if JAX_PLATFORMS asks for it, and otherwise with a warning.
    """
    platforms = _chosen_platforms()
    wants_gpu = {"cuda", "gpu"} & set(platforms)
    variables = _xla_variables(config, count) if has_plugin() and (wants_gpu or not platforms) else {}
    added = {name: value for name, value in variables.items() if not os.environ.get(name)}

    def keep_record(record: logging.LogRecord) -> bool:
        # JAX's warning is dropped because the one below also says how to fix the problem.
        return "CUDA-enabled jaxlib is not installed" not in record.getMessage()

    bridge_logger = logging.getLogger("jax._src.xla_bridge")
    bridge_logger.addFilter(keep_record)
    os.environ.update(added)
    try:
        yield
    except (RuntimeError, AssertionError) as error:  # JAX fails an assertion if it skipped every chosen platform
        if not wants_gpu or (isinstance(error, RuntimeError) and has_plugin()):
            raise
        raise ConfigError(f"JAX_PLATFORMS asks for a GPU, but {_why_gpu_unused()}") from None
    finally:
        bridge_logger.removeFilter(keep_record)
        for name in added:
            del os.environ[name]
    if not platforms and jax.default_backend() == "cpu" and has_nvidia_gpu():
        _warn_unused_once(_why_gpu_unused())


def _xla_variables(config: EngineConfig, count: int) -> dict[str, str]:
    """Returns the environment variables that configure XLA's GPU allocator and dispatch for these settings."""
    variables = {}
    if not os.environ.get(OLD_FRACTION):  # JAX refuses to start if both variables are set
        visible = jax.config.values["jax_cuda_visible_devices"]
        ordinals = range(count) if visible == "all" else sorted(map(int, visible.split(",")))[:count]
        free_fractions = [(free - RESERVE) / total for free, total in filter(None, map(_read_memory, ordinals))]
        requested = 1 if config.kv_cache_memory_bytes else config.gpu_memory_utilization
        variables[FRACTION] = str(max(min([requested, *free_fractions]), 0.001))
    # With an explicit cache size, only the memory that is needed is taken. That requires CUDA's allocator, because the
    # default one grows by doubling.
    if config.kv_cache_memory_bytes:
        variables |= {PREALLOCATE: "false", ALLOCATOR: "cuda_async"}
    # Without asynchronous dispatch, sampling blocks the host.
    if config.pipeline_parallel_size > 1 or config.async_scheduling is not False:
        variables[ASYNC_DISPATCH] = "1"
    return variables


def gpu_memory(devices: Sequence[Any]) -> tuple[int, Limit]:
    """Returns the total memory of the smallest of these GPUs, and the tightest limit on any of them."""
    totals, allowed, available, max_in_use = [], math.inf, math.inf, 0
    for device in devices:
        stats, info = device.memory_stats() or {}, _read_memory(device.local_hardware_id)
        if stats.get("bytes_limit") == 0:  # CUDA's own allocator reports 0 when it has no limit
            del stats["bytes_limit"]
        if not info and "bytes_limit" not in stats:
            raise ConfigError(f"the memory of {device.device_kind} cannot be read; unset {ALLOCATOR}")
        totals.append(info.total if info else stats["bytes_limit"])
        in_use = stats.get("bytes_in_use", 0)
        allowed, max_in_use = min(allowed, stats.get("bytes_limit", math.inf) - in_use), max(max_in_use, in_use)
        # The driver's free memory is meaningful only if the size of JAX's pool is known. Otherwise memory that looks
        # taken may be JAX's own.
        if info and ("pool_bytes" in stats or "bytes_limit" not in stats):
            available = min(available, stats.get("pool_bytes", in_use) - in_use + max(info.free - RESERVE, 0))
    if max_in_use > RESERVE:
        cause = "this process holds other arrays there"
    elif available < allowed + RESERVE / 8:
        cause = "other programs and CUDA itself hold the rest"
    else:
        cause = f"JAX was started with a limit, which {OLD_FRACTION if os.environ.get(OLD_FRACTION) else FRACTION} sets"
    return min(totals), Limit(int(min(allowed, available)), cause)


def return_freed_memory(device: Any) -> None:
    """Makes CUDA's allocator release freed memory, which it does only when something waits for the device."""
    jnp.zeros((), device=device).block_until_ready()


def has_plugin() -> bool:
    """Returns whether JAX's CUDA plugin is installed."""
    return any("cuda" in plugin.name for plugin in entry_points(group="jax_plugins"))


def _chosen_platforms() -> list[str]:
    return [name for name in (jax.config.values["jax_platforms"] or "").split(",") if name]


def _why_gpu_unused() -> str:
    if has_plugin():
        return "JAX finds no GPU that it can open; see CUDA_VISIBLE_DEVICES, and that the driver is 580 or later"
    return 'tpu-serve was installed without CUDA; pip install ".[cuda]" adds it'


@cache
def _warn_unused_once(cause: str) -> None:
    logger.warning("This machine appears to have an NVIDIA GPU, but the model runs on the CPU, as %s.", cause)


def _read_memory(ordinal: int) -> _MemoryInfo | None:
    """Returns a GPU's free and total memory from the CUDA driver, or None if they cannot be read.

    JAX knows only about its own allocations, and NVML numbers the devices differently.
    """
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
    return None if failed else _MemoryInfo(free.value, total.value)

"""Describes the devices that a plan is made for, and finds those that JAX can open."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from tpu_serve.config import EngineConfig
from tpu_serve.devices.attached import has_tpu
from tpu_serve.devices.cards import Card
from tpu_serve.devices.chips import chip_of
from tpu_serve.devices.gpus import Limit, card_of, gpu_memory, opening_gpus
from tpu_serve.errors import ConfigError


@dataclass(frozen=True)
class Hardware:
    """A set of identical devices: those of this host or group of hosts, or a target of `tpu-serve plan`."""

    name: str
    platform: str
    device_kind: str
    count: int
    memory: int | None  # bytes per device; None on a CPU, whose memory the planner does not budget
    spans_hosts: bool
    # Real devices, or the compiler's abstract ones. It is empty when the plan is only reported.
    devices: Sequence[Any] = ()
    leader: int | None = None  # with several hosts, JAX's process index of the one that schedules
    card: Card | None = None  # set for NVIDIA GPUs
    limit: Limit | None = None  # set when only part of the memory is available to this process


def keep_libtpu_offline() -> None:
    """Stops an installed libtpu from waiting for the cloud metadata server on a machine that has no TPU."""
    if not has_tpu():
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")


def find_hardware(config: EngineConfig, leader: int | None = None) -> Hardware:
    """Returns this host's devices or, if `leader` is given, the devices of all the hosts."""
    keep_libtpu_offline()
    used_per_host = -(-config.tensor_parallel_size * config.pipeline_parallel_size // config.num_processes)
    try:
        with opening_gpus(config, used_per_host):
            local = jax.local_devices()
    except RuntimeError as error:
        raise ConfigError(f"JAX cannot open its devices: {error}") from None
    name, devices = ("this host", local) if leader is None else ("the group", jax.devices())
    platform, kind = local[0].platform, local[0].device_kind
    memory, limit = None, None
    if chip := chip_of(kind):
        memory = chip.hbm_bytes
    elif platform != "cpu":
        memory, limit = gpu_memory(local[:used_per_host])
    spans_hosts = leader is not None
    return Hardware(name, platform, kind, len(devices), memory, spans_hosts, devices, leader, card_of(local[0]), limit)

"""The devices that a plan is made for."""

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
    name: str
    platform: str
    device_kind: str
    count: int
    memory: int | None  # of each device; a CPU's is not ours to deal out
    spans_hosts: bool
    devices: Sequence[Any] = ()  # real ones, a compiler's stand-ins, or none where a plan is only to be read
    leader: int | None = None  # JAX's index of the process that schedules, if there are several
    card: Card | None = None
    limit: Limit | None = None  # where the memory is not all ours


def keep_libtpu_offline() -> None:
    """With no TPU attached, an installed libtpu would still wait for a cloud metadata server."""
    if not has_tpu():
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")


def find_hardware(config: EngineConfig, leader: int | None = None) -> Hardware:
    """This host's devices or, given their leader, those of all the hosts."""
    keep_libtpu_offline()
    in_use = -(-config.tensor_parallel_size * config.pipeline_parallel_size // config.num_processes)
    try:
        with opening_gpus(config, in_use):
            own = jax.local_devices()
    except RuntimeError as error:
        raise ConfigError(f"JAX cannot open its devices: {error}") from None
    name, devices = ("this host", own) if leader is None else ("the group", jax.devices())
    platform, kind = own[0].platform, own[0].device_kind
    memory, limit = None, None
    if chip := chip_of(kind):
        memory = chip.hbm_bytes
    elif platform != "cpu":
        memory, limit = gpu_memory(own[:in_use])
    spans_hosts = leader is not None
    return Hardware(name, platform, kind, len(devices), memory, spans_hosts, devices, leader, card_of(own[0]), limit)

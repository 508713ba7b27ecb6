"""The devices that a plan is for, and which of them each stage gets."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, Mesh

from tpu_serve.cards import Card
from tpu_serve.chips import chip_of
from tpu_serve.config import EngineConfig
from tpu_serve.errors import ConfigError
from tpu_serve.sharding.attached import has_tpu
from tpu_serve.sharding.gpus import Limit, card_of, gpu_memory, opening_gpus
from tpu_serve.sharding.mesh import AXIS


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

    def meshes(self, stages: int, size: int) -> list[Any]:
        self._check(stages, size)
        if not self.devices:
            return [AbstractMesh((size,), (AXIS,))] * stages
        if size == self.count:
            return [Mesh(mesh_utils.create_device_mesh((size,), self.devices), (AXIS,))]  # neighbours share a link
        # JAX lists devices host by host, so a stage's sums stay within a host where they can.
        groups = [self.devices[stage * size :][:size] for stage in range(stages)]
        # The leader's stages come last, so that the tokens appear where they are needed.
        groups.sort(key=lambda group: any(device.process_index == self.leader for device in group))
        return [Mesh(np.array(group), (AXIS,)) for group in groups]

    def _check(self, stages: int, size: int) -> None:
        needed = stages * size
        asked = f"tensor_parallel_size{' times pipeline_parallel_size' if stages > 1 else ''} is {needed}"
        if self.spans_hosts and needed != self.count:
            raise ConfigError(f"{asked}, but {self.name} has {self.count} devices on several hosts, and must use all")
        if needed > self.count:
            cure = f"set JAX_NUM_CPU_DEVICES={needed} before starting Python" if self.platform == "cpu" else "lower it"
            raise ConfigError(f"{asked}, but {self.name} has {self.count} {self.platform} device(s); {cure}")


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

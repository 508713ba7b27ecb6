"""The hardware that `--target` can name, TPU slices and NVIDIA GPUs, to plan and compile for without having it."""

import importlib.util
import math
import os
import re
from dataclasses import dataclass, replace
from typing import Any

from jax.experimental import topologies

from tpu_serve.devices.cards import CARDS, KIB, Card
from tpu_serve.devices.chips import CHIPS
from tpu_serve.devices.gpus import has_plugin
from tpu_serve.devices.hardware import Hardware, keep_libtpu_offline
from tpu_serve.errors import ConfigError

GPUS_PER_HOST = 8
GPU_COUNTS = (*range(1, GPUS_PER_HOST + 1), 16, 32, 64)


@dataclass(frozen=True)
class GpuTarget:
    """Some NVIDIA GPUs of one kind."""

    card: str
    count: int

    @property
    def hardware(self) -> Hardware:
        card, name = CARDS[self.card], f"{self.card}:{self.count}"
        return Hardware(name, "gpu", card.name, self.count, card.hbm_bytes, self.count > GPUS_PER_HOST, card=card)

    def larger(self) -> list["GpuTarget"]:
        return [GpuTarget(self.card, count) for count in GPU_COUNTS if count > self.count and count.bit_count() == 1]

    def for_compiler(self) -> Hardware:
        """Returns the hardware with the compiler's stand-ins for its devices."""
        if not has_plugin():
            raise ConfigError("compiling needs the GPU compiler; install tpu-serve[cuda], on Linux")
        topology = f"1x{max(self.count // GPUS_PER_HOST, 1)}x{min(self.count, GPUS_PER_HOST)}"
        found = topologies.get_topology_desc(
            platform="cuda", target_config=_description(CARDS[self.card]), topology=topology
        )
        return replace(self.hardware, devices=found.devices)


def _description(card: Card) -> str:
    """Returns XLA's GpuTargetConfigProto for a card, as text.

    The memory is overstated by a quarter because, with no allocator to ask, XLA keeps a program to 80% of it.
    """
    major, minor = card.capability
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    device = {
        "name": f'"{card.name}"',
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} {extension} }}",
        "core_count": card.cores,
        "device_memory_size": card.hbm_bytes * 5 // 4,
        "memory_bandwidth": int(card.hbm_gb_per_second * 1e9),
        "shared_memory_per_block_optin": card.shared_bytes,
        "shared_memory_per_core": card.shared_bytes + KIB,
        "shared_memory_per_block": 48 * KIB,
        "threads_per_warp": 32,
        **dict.fromkeys(["threads_per_block_limit", "thread_dim_limit_x", "thread_dim_limit_y"], 1024),
        "thread_dim_limit_z": 64,
        "block_dim_limit_x": 2**31 - 1,
        **dict.fromkeys(["block_dim_limit_y", "block_dim_limit_z"], 2**16 - 1),
        **dict.fromkeys(["registers_per_block_limit", "registers_per_core_limit"], 2**16),
        **dict.fromkeys(["driver_version", "runtime_version", "compile_time_toolkit_version"], '"13.0.0"'),
        # These affect only XLA's choice of fusions, so an H100's values serve for every card.
        "threads_per_core_limit": 2048,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.98,
        "l2_cache_size": 50 * KIB**2,
    }
    fields = " ".join(f"{name}: {value}" for name, value in device.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{card.name}" dnn_version_info {{ major: 9 minor: 10 }} '
        f"gpu_device_info {{ {fields} }}"
    )


TOPOLOGIES_2D = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
TOPOLOGIES_3D = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8")


@dataclass(frozen=True)
class _Generation:
    topologies: tuple[str, ...]
    cloud_name: str
    compiler_name: str
    counted_per_chip: int  # Cloud's names count chips for some generations, and cores for others
    devices_per_chip: int


GENERATIONS = {
    "v5e": _Generation(TOPOLOGIES_2D, "v5litepod", "v5e", 1, 1),
    "v5p": _Generation(TOPOLOGIES_3D, "v5p", "v5p", 2, 1),
    "v6e": _Generation(TOPOLOGIES_2D, "v6e", "v6e", 1, 1),
    "v7x": _Generation(("1x1x1", *TOPOLOGIES_3D), "tpu7x", "tpu7x", 2, 2),
}


@dataclass(frozen=True)
class Target:
    """A TPU slice."""

    chip: str
    topology: str

    @classmethod
    def parse(cls, text: str) -> "Target | GpuTarget":
        name, separator, size = (re.split("([:-])", text.lower(), maxsplit=1) + [""] * 2)[:3]
        chip = next((chip for chip, known in GENERATIONS.items() if name in (chip, known.cloud_name)), None)
        by_size: dict[str, Target | GpuTarget]
        if name in CARDS:
            by_size = {str(count): GpuTarget(name, count) for count in GPU_COUNTS}
        elif chip:
            targets = [cls(chip, topology) for topology in GENERATIONS[chip].topologies]
            by_size = {str(target.cloud_size) if separator == "-" else target.topology: target for target in targets}
        else:
            raise ConfigError(
                f"target {text!r} is unknown; give a chip ({', '.join(GENERATIONS)}) and a size, as v6e:2x2 or v6e-4, "
                f"or a card ({', '.join(CARDS)}) and a count, as h100:4"
            )
        if size not in by_size:
            known = ", ".join(f"{name}{separator or ':'}{size}" for size in by_size)
            raise ConfigError(f"there is no target {text!r}; there are {known}")
        return by_size[size]

    @property
    def chips(self) -> int:
        return math.prod(map(int, self.topology.split("x")))

    @property
    def cloud_size(self) -> int:
        return self.chips * GENERATIONS[self.chip].counted_per_chip

    @property
    def hardware(self) -> Hardware:
        chip, count = CHIPS[self.chip], self.chips * GENERATIONS[self.chip].devices_per_chip
        spans_hosts = self.chips > (8 if self.topology in TOPOLOGIES_2D else 4)
        return Hardware(f"{self.chip}:{self.topology}", "tpu", chip.device_kinds[0], count, chip.hbm_bytes, spans_hosts)

    def larger(self) -> list["Target"]:
        targets = (Target(self.chip, topology) for topology in GENERATIONS[self.chip].topologies)
        return [target for target in targets if target.chips > self.chips]

    def for_compiler(self) -> Hardware:
        """Returns the hardware with the compiler's stand-ins for its devices."""
        if not importlib.util.find_spec("libtpu"):
            raise ConfigError("compiling needs the TPU compiler; install tpu-serve[tpu], on Linux for x86-64")
        keep_libtpu_offline()
        # libtpu requires these variables, although the topology alone picks the chip.
        alone = {"TPU_ACCELERATOR_TYPE": "v6e-4", "TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"}
        for variable, value in (alone | {"ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}).items():
            os.environ.setdefault(variable, value)
        bounds: dict[str, Any] = {"chips_per_host_bounds": (1, 1, 1)} if self.chips == 1 else {}
        name = f"{GENERATIONS[self.chip].compiler_name}:{self.topology}"
        devices = topologies.get_topology_desc(name, "tpu", **bounds).devices
        return replace(self.hardware, devices=sorted(devices, key=lambda device: (device.process_index, device.id)))

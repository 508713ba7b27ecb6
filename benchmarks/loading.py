"""Loading's time and memory beside just reading the files, in one run: `python benchmarks/loading.py`.

Each figure comes from a process of its own, and the best of the rounds counts. The files come from the disk, or with
--warm from the page cache. Memory is the peak resident size, less what was there before, and less the weights,
which on a CPU lie in it. The deep checkpoint has the model's layers four times over.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

import jax
import numpy as np
from huggingface_hub import snapshot_download

from tpu_serve.checkpoint.files.folder import Folder
from tpu_serve.checkpoint.loading import load_weights
from tpu_serve.config import EngineConfig
from tpu_serve.devices.hardware import find_hardware
from tpu_serve.planning.planner import Planner
from tpu_serve.sharding.mesh import bytes_per_device

WAYS = {
    "read into memory": None,
    "read and discard": None,
    "load": {"in_place": True},
    "load by layer": {"in_place": False},  # as for an accelerator
    "load as INT8": {"in_place": True, "quantization": "int8"},
}


def kilobytes(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(folder: Path, way: str, warm: bool) -> dict[str, float]:
    def read() -> int:
        if way == "read into memory":
            return sum(map(len, [np.fromfile(file, np.uint8) for file in files]))
        buffer = bytearray(2**24)
        for file in files:
            with file.open("rb", buffering=0) as stream:
                while stream.readinto(buffer):
                    pass
        return 0

    def load() -> int:
        config = EngineConfig(quantization=WAYS[way].get("quantization"))
        (stage,) = Planner(Folder(folder), config).plan(hardware).stages
        jax.block_until_ready(load_weights(stage.sources, stage.mesh, WAYS[way]["in_place"], show_progress=False))
        return bytes_per_device(stage.weights)

    hardware, files = find_hardware(EngineConfig()), list(folder.glob("*.safetensors"))
    for file in () if warm else files:
        with file.open("rb") as stream:
            os.fsync(stream)
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    work: Callable[[], int] = load if WAYS[way] else read
    before, start = kilobytes("VmRSS"), time.perf_counter()
    held = work()
    return {"seconds": time.perf_counter() - start, "extra": (1024 * (kilobytes("VmHWM") - before) - held) / 1e9}


def write_deep(source: Path, out: Path) -> None:
    from safetensors.torch import load_file, save_file

    config = json.loads((source / "config.json").read_text())
    depth, tensors = config["num_hidden_layers"], load_file(shutil.copy(source / "model.safetensors", out))
    (out / "model.safetensors").rename(out / "0.safetensors")
    for copy in range(1, 4):
        numbered = (name.split(".", 3) for name in tensors if name.startswith("model.layers."))
        moved = {f"model.layers.{int(parts[2]) + copy * depth}.{parts[3]}": ".".join(parts) for parts in numbered}
        save_file({new: tensors[old] for new, old in moved.items()}, out / f"{copy}.safetensors")
    (out / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 4 * depth}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm", action="store_true")
    parser.add_argument("--only", nargs=2, metavar=("FOLDER", "WAY"), help="measure one, and print JSON")
    arguments = parser.parse_args()
    if arguments.only:
        print(json.dumps(measure(Path(arguments.only[0]), arguments.only[1], arguments.warm)))
        return
    source = Path(snapshot_download(arguments.model, allow_patterns=["config.json", "model.safetensors"]))
    with tempfile.TemporaryDirectory() as deep:
        print(f"{'':24}{'seconds':>9}{'x reading':>11}{'extra GB':>10}")
        for name, folder in (("model", source), ("deep", Path(deep))):
            if name == "deep":
                write_deep(source, folder)
            commands = {way: [sys.executable, __file__, *sys.argv[1:], "--only", folder, way] for way in WAYS}
            rounds = [
                {way: json.loads(subprocess.check_output(commands[way])) for way in WAYS}
                for _ in range(arguments.rounds)
            ]
            best = {way: min(each[way]["seconds"] for each in rounds) for way in WAYS}
            for way in WAYS:
                extra = max(each[way]["extra"] for each in rounds)
                print(
                    f"{name:6}{way:18}{best[way]:9.2f}{best[way] / best['read into memory']:11.2f}{extra:10.2f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()

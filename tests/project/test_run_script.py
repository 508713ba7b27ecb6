"""Checks that ./run installs the extra for the accelerator that JAX will find."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from jax._src import hardware_utils

from tpu_serve.devices import attached

ROOT = Path(__file__).parents[2]

# A fake Python. It runs the accelerator detection on the fake /sys and /dev under $MACHINE, and its pip only prints
# what it was asked to install.
PYTHON = f"""#!/usr/bin/env bash
case "$*" in
  *attached.py) sed -E "s#Path\\(\\"/#Path(\\"$MACHINE/#g" "${{@: -1}}" | {sys.executable} -I -S - ;;
  "-m venv"*) mkdir -p "$4/bin" && cp "$0" "$4/bin/python" && ln -s "$(type -P true)" "$4/bin/tpu-serve" ;;
  "-m pip"*) echo "${{@: -1}}" ;;
esac
"""


@pytest.mark.parametrize(
    ("pci", "files", "extra"),
    [
        ([], [], ""),
        (["0x1ae0 0x0042"], [], ""),  # a network card of Google's
        (["0x8086 0x0063"], ["vfio/12", "accel0"], ""),  # other vendors' devices have such files too
        (["0x1ae0 0x0042", "0x1ae0 0x0076"], [], "[tpu]"),
        (["0x10de 0x2330"], ["vfio/3", "nvidia0"], "[cuda]"),
        ([], ["nvidiactl", "nvidia5"], "[cuda]"),  # a container that was given one card of several
        ([], ["dxg"], "[cuda]"),
    ],
)
def test_the_extra_follows_the_machine(tmp_path, pci, files, extra):
    contents = {f"dev/{name}": "" for name in files} | {"python": PYTHON}
    for slot, ids in enumerate(pci):
        for name, value in zip(("vendor", "device"), ids.split(), strict=True):
            contents[f"sys/bus/pci/devices/0000:00:0{slot}.0/{name}"] = f"{value}\n"
    for name in ("run", "pyproject.toml", "scripts/environment.sh", "tpu_serve/devices/attached.py"):
        contents[name] = (ROOT / name).read_text()
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
        (tmp_path / name).chmod(0o755)
    variables = os.environ | dict(PYTHON=tmp_path / "python", MACHINE=tmp_path)
    done = subprocess.run([tmp_path / "run"], env=variables, capture_output=True, text=True, check=True)
    assert done.stderr.splitlines()[-1] == f"{tmp_path}{extra}"
    again = subprocess.run([tmp_path / "run"], env=variables | dict(PYTHON="absent"), capture_output=True, check=True)
    assert not again.stderr


def test_detection_uses_the_same_ids_and_files_as_jax():
    assert hardware_utils._GOOGLE_PCI_VENDOR_ID == attached.GOOGLE_VENDOR_ID
    assert hardware_utils._TPU_PCI_DEVICE_IDS.keys() == attached.TPU_DEVICE_IDS
    assert [f"/dev/{name}" for name in attached.NVIDIA_FILES] == hardware_utils._NVIDIA_GPU_DEVICES


def test_a_missing_python_is_named(tmp_path):
    for name in ("run", "scripts"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    done = subprocess.run([tmp_path / "run"], env=os.environ | dict(PYTHON="absent"), capture_output=True, text=True)
    assert done.returncode == 2 and "needs Python 3.11" in done.stderr

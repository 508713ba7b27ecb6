"""Detects which kind of accelerator this machine has, from the same PCI ids and device files that JAX checks.

`./run` runs this file as a script before anything is installed, so it imports only the standard library.
"""

from contextlib import suppress
from pathlib import Path

PCI_DEVICES, DEVICE_FILES = Path("/sys/bus/pci/devices"), Path("/dev")
GOOGLE_VENDOR_ID = "0x1ae0"  # not enough to identify a TPU: Google Cloud's network cards have it too
TPU_DEVICE_IDS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
NVIDIA_FILES = ("nvidia0", "nvidiactl", "dxg")  # a container may lack the first, and WSL has only the last


def has_tpu() -> bool:
    for device in PCI_DEVICES.glob("*"):
        with suppress(OSError):
            is_google = (device / "vendor").read_text().strip() == GOOGLE_VENDOR_ID
            if is_google and (device / "device").read_text().strip() in TPU_DEVICE_IDS:
                return True
    return False


def has_nvidia_gpu() -> bool:
    return any((DEVICE_FILES / name).exists() for name in NVIDIA_FILES)


def needed_extra() -> str:
    """Returns the pip extra that this machine's accelerator needs, or "" if it has none."""
    return "tpu" if has_tpu() else "cuda" if has_nvidia_gpu() else ""


if __name__ == "__main__":
    print(needed_extra())

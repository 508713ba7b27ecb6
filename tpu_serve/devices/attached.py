"""Which accelerator this machine has, by the signs that JAX itself goes by.

`./run` runs this file as a script before anything is installed, so it imports only the standard library.
"""

from contextlib import suppress
from pathlib import Path

PCI_DEVICES, DEVICE_FILES = Path("/sys/bus/pci/devices"), Path("/dev")
GOOGLE = "0x1ae0"  # which is also the vendor of every Google Cloud machine's network card
TPUS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
NVIDIA_FILES = ("nvidia0", "nvidiactl", "dxg")  # a container may lack the first, and WSL has only the last


def has_tpu(pci_devices: Path = PCI_DEVICES) -> bool:
    for device in pci_devices.glob("*"):
        with suppress(OSError):
            if (device / "vendor").read_text().strip() == GOOGLE and (device / "device").read_text().strip() in TPUS:
                return True
    return False


def has_nvidia_gpu(device_files: Path = DEVICE_FILES) -> bool:
    return any((device_files / name).exists() for name in NVIDIA_FILES)


def needed_extra(pci_devices: Path = PCI_DEVICES, device_files: Path = DEVICE_FILES) -> str:
    """The extra of this package that the machine needs, if any."""
    return "tpu" if has_tpu(pci_devices) else "cuda" if has_nvidia_gpu(device_files) else ""


if __name__ == "__main__":
    print(needed_extra())

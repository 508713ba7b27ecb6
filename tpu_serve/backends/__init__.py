"""One back end for each kind of device, and the choice among them. `backend.py` defines what a back end offers."""

import logging
from importlib.util import find_spec

from tpu_serve.backends.backend import Backend
from tpu_serve.backends.cpu import CpuBackend, library
from tpu_serve.backends.gpu import GpuBackend
from tpu_serve.backends.tpu import TpuBackend
from tpu_serve.backends.xla import XlaBackend
from tpu_serve.devices.cards import Card
from tpu_serve.devices.chips import CHIPS, chip_of
from tpu_serve.errors import ConfigError

logger = logging.getLogger(__name__)

TRITON = "jax.experimental.pallas.triton"


def choose_backend(kernels: str, platform: str, device_kind: str, card: Card | None = None) -> Backend:
    """Returns the back end for a device and the `kernels` setting. XLA's serves any device that has no faster one."""
    chip = chip_of(device_kind)
    if kernels == "xla":
        return XlaBackend(platform, chip, card)
    if chip:
        return TpuBackend(platform, chip)
    if platform == "cpu" and not card:
        if kernels == "pallas":
            return TpuBackend(platform, CHIPS["v6e"])
        if not (obstacle := library.register()):
            return CpuBackend(platform)
    elif not card or not card.has_kernels:
        obstacle = f"There are no Pallas kernels for {device_kind}"
    elif not find_spec(TRITON):
        obstacle = "This release of JAX has no Triton back end for Pallas"
    else:
        return GpuBackend(platform, card=card)
    if kernels == "pallas":
        raise ConfigError(f"{obstacle}; use kernels='auto'")
    logger.warning("%s, so the slower XLA kernels run.", obstacle)
    return XlaBackend(platform, card=card)

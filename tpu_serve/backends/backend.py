"""Which kernels run, and the memory layout that they want. Every device has a back end, so the choice cannot fail."""

import logging
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from tpu_serve.backends.cpu import library
from tpu_serve.devices.cards import Card
from tpu_serve.devices.chips import CHIPS, LANES, SUBLANES, Chip, chip_of
from tpu_serve.errors import ConfigError
from tpu_serve.operands.weight import FP8, LIMITS, NIBBLES, Scheme, bits_dtype

logger = logging.getLogger(__name__)

TRITON = "jax.experimental.pallas.triton"  # newer JAX lacks it, so the GPU kernels are imported only where they run


@dataclass(frozen=True)
class Backend:
    kernels: Literal["pallas", "triton", "native", "xla"]  # the first two are Pallas, for TPUs and for GPUs
    platform: str
    chip: Chip | None = None  # the TPU, or the one whose kernels a CPU interprets
    card: Card | None = None  # the GPU, likewise

    @property
    def interpret(self) -> bool:
        return self.platform == "cpu"

    @property
    def is_pallas(self) -> bool:
        return self.kernels in ("pallas", "triton")

    @property
    def alignment(self) -> int:
        """Widths are padded to a multiple of this."""
        return LANES if self.kernels == "pallas" else 1

    def input_multiple(self, dtype: str) -> int:
        """A matrix's inputs are padded to a multiple of this."""
        if dtype == "int4":
            return NIBBLES * (SUBLANES if self.kernels == "pallas" else 1)
        return 2 if self.kernels == "triton" and dtype in LIMITS else 1  # it may read bytes in pairs

    def buffer_dtype(self, dtype: str) -> str:
        """The type of a large buffer whose elements mean `dtype`."""
        if dtype == "int4":
            return "int32"
        if self.kernels == "triton":  # which knows no FP8 type on a card without
            return bits_dtype(dtype) if dtype == FP8 and self.card and not self.card.has_fp8 else dtype
        return bits_dtype(dtype) if self.platform == "cpu" and self.kernels != "pallas" else dtype

    def is_fast(self, dtype: str) -> bool:
        """Whether quantizing activations to this type pays for the accuracy that it costs."""
        if self.card:
            return self.kernels == "triton" and dtype in self.card.fast_8bit
        return self.chip is not None and self.chip.fast_8bit == dtype

    def rate_of(self, dtype: str) -> str:
        """The reason for `is_fast`."""
        device = self.card or self.chip
        name = device.name if device else "this device"
        if self.is_fast(dtype):
            return f"{name} multiplies {dtype} at twice the rate"
        if self.card and dtype == FP8 and not self.card.has_fp8:
            return f"{name} has no FP8 arithmetic"
        return f"{'these kernels multiply' if self.card else f'{name} multiplies'} {dtype} no faster"

    def scheme(self, dtype: str, quantize_activations: bool) -> Scheme:
        if dtype == FP8 and self.chip and self.kernels == "pallas" and not quantize_activations:
            dtype = self.chip.cheap_fp8
        return Scheme(dtype, quantize_activations, outputs_first=self.kernels != "pallas")

    def __str__(self) -> str:
        if (device := self.card or self.chip) and self.is_pallas:
            return f"Pallas kernels for {device.name}" + (", interpreted" if self.interpret else "")
        return "native CPU kernels" if self.kernels == "native" else "XLA kernels"


def choose_backend(kernels: str, platform: str, device_kind: str, card: Card | None = None) -> Backend:
    chip = chip_of(device_kind)
    if kernels == "xla":
        return Backend("xla", platform, chip, card)
    if chip:
        return Backend("pallas", platform, chip)
    if platform == "cpu" and not card:
        if kernels == "pallas":
            return Backend("pallas", platform, CHIPS["v6e"])
        if not (obstacle := library.register()):
            return Backend("native", platform)
    elif not card or not card.has_kernels:
        obstacle = f"There are no Pallas kernels for {device_kind}"
    elif not find_spec(TRITON):
        obstacle = "This release of JAX has no Triton back end for Pallas"
    else:
        return Backend("triton", platform, card=card)
    if kernels == "pallas":
        raise ConfigError(f"{obstacle}; use kernels='auto'")
    logger.warning("%s, so the slower XLA kernels run.", obstacle)
    return Backend("xla", platform, card=card)

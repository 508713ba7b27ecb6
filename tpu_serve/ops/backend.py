"""Which kernels run, and the memory layout that they want. Every device has a back end, so the choice cannot fail."""

import logging
from dataclasses import dataclass
from typing import Literal

from tpu_serve.chips import CHIPS, LANES, Chip, chip_of
from tpu_serve.errors import ConfigError
from tpu_serve.ops.cpu import library
from tpu_serve.weight import Scheme, bits_dtype

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    kernels: Literal["pallas", "native", "xla"]
    platform: str
    chip: Chip | None = None  # the TPU, or the one whose kernels a CPU interprets

    @property
    def interpret(self) -> bool:
        return self.platform == "cpu"

    @property
    def alignment(self) -> int:
        """Widths are padded to a multiple of this."""
        return LANES if self.kernels == "pallas" else 1

    def buffer_dtype(self, dtype: str) -> str:
        """The type of a large buffer whose elements mean `dtype`."""
        if dtype == "int4":
            return "int32"
        return bits_dtype(dtype) if self.platform == "cpu" and self.kernels != "pallas" else dtype

    def is_fast(self, dtype: str) -> bool:
        """Whether quantizing activations to this type pays for the accuracy that it costs."""
        return self.chip is not None and self.chip.fast_8bit == dtype

    def scheme(self, dtype: str, quantize_activations: bool) -> Scheme:
        if dtype == "float8_e4m3fn" and self.chip and self.kernels == "pallas" and not quantize_activations:
            dtype = self.chip.cheap_fp8
        return Scheme(dtype, quantize_activations, outputs_first=self.kernels != "pallas")

    def __str__(self) -> str:
        if self.chip and self.kernels == "pallas":
            return f"Pallas kernels for {self.chip.name}" + (", interpreted" if self.interpret else "")
        return "native CPU kernels" if self.kernels == "native" else "XLA kernels"


def choose_backend(kernels: str, platform: str, device_kind: str) -> Backend:
    chip = chip_of(device_kind)
    if kernels == "xla":
        return Backend("xla", platform, chip)
    if chip:
        return Backend("pallas", platform, chip)
    if kernels == "pallas":
        if platform != "cpu":
            raise ConfigError(f"there are no Pallas kernels for {device_kind}; use kernels='auto'")
        return Backend("pallas", platform, CHIPS["v6e"])
    obstacle = library.register() if platform == "cpu" else f"There are no tuned kernels for {device_kind}"
    if obstacle:
        logger.warning("%s, so the slower XLA kernels run.", obstacle)
    return Backend("xla" if obstacle else "native", platform)

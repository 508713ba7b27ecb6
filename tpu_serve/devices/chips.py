"""The specifications of the TPU generations that the kernels support."""

from dataclasses import dataclass

MIB, GIB = 2**20, 2**30
LANES = 128  # the width of a vector register, and so of a tile in memory
SUBLANES = 8  # the height of a vector register, in 32-bit rows
SMEM_BYTES = MIB  # the size of scalar memory


@dataclass(frozen=True)
class Chip:
    """One TPU generation. The figures are for one JAX device; a v7x chip appears as two devices."""

    name: str
    device_kinds: tuple[str, ...]  # the values of JAX's `device_kind` for this chip
    hbm_gib: float  # the part of HBM that the compiler lets programs use
    hbm_gb_per_second: float
    bfloat16_teraflops: float
    vmem_bytes: int
    mxu_width: int
    fast_8bit: str  # the type that the MXU multiplies at twice the rate of bfloat16
    cheap_fp8: str  # the FP8 type that widens to bfloat16 at almost no cost

    @property
    def hbm_bytes(self) -> int:
        return int(self.hbm_gib * GIB)


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v5e", ("TPU v5 lite", "TPU v5e"), 15.75, 819, 197, 128 * MIB, 128, "int8", "float8_e4m3b11fnuz"),
        Chip("v5p", ("TPU v5", "TPU v5p"), 95, 2765, 459, 64 * MIB, 128, "int8", "float8_e4m3b11fnuz"),
        Chip("v6e", ("TPU v6 lite", "TPU v6e"), 31.25, 1638, 918, 128 * MIB, 256, "int8", "float8_e4m3b11fnuz"),
        Chip("v7x", ("TPU7x",), 94.75, 3690, 1153.5, 64 * MIB, 256, "float8_e4m3fn", "float8_e4m3fn"),
    )
}


def chip_of(device_kind: str) -> Chip | None:
    return next((chip for chip in CHIPS.values() if device_kind in chip.device_kinds), None)

"""The specifications of NVIDIA GPUs.

The kernels need only the properties that a device reports about itself, so they also run on GPUs that are not in
`CARDS`. The table lets `tpu-serve plan` target a GPU that this machine does not have.
"""

from dataclasses import dataclass

KIB, GIB = 2**10, 2**30


@dataclass(frozen=True)
class Card:
    """One model of NVIDIA GPU."""

    name: str
    capability: tuple[int, int]  # the CUDA compute capability
    cores: int  # streaming multiprocessors
    shared_bytes: int  # the maximum shared memory that a kernel may request
    hbm_gib: float = 0  # this field and those below are known only for the GPUs in CARDS
    hbm_gb_per_second: float = 0
    bfloat16_teraflops: float = 0

    @property
    def hbm_bytes(self) -> int:
        return int(self.hbm_gib * GIB)

    @property
    def has_kernels(self) -> bool:
        """Whether the Pallas GPU kernels run on it. Triton uses tensor cores only from Ampere on."""
        return self.capability >= (8, 0)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def has_tensor_memory(self) -> bool:
        """Whether matmuls accumulate in Blackwell's tensor memory."""
        return self.capability[0] in (10, 11)

    @property
    def fast_8bit(self) -> tuple[str, ...]:
        """The 8-bit dtypes that the kernels multiply natively on tensor cores.

        FP8 is left out on Hopper. Its FP8 tensor cores accumulate imprecisely, and Pallas has no way to permit that, so
        Triton widens the operands to float16.
        """
        return ("int8", "float8_e4m3fn") if self.has_fp8 and self.capability != (9, 0) else ("int8",)


CARDS = {
    "t4": Card("Tesla T4", (7, 5), 40, 64 * KIB, 14.5, 320, 8.1),
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 163 * KIB, 79.1, 2039, 312),
    "l4": Card("NVIDIA L4", (8, 9), 58, 99 * KIB, 21.9, 300, 121),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 227 * KIB, 79.1, 3352, 989),
    "h200": Card("NVIDIA H200", (9, 0), 132, 227 * KIB, 139.7, 4800, 989),
    "b200": Card("NVIDIA B200", (10, 0), 148, 227 * KIB, 178.3, 7700, 2250),
}

"""The back end for NVIDIA GPUs: the Pallas Triton kernels of `pallas_kernels/gpu`.

The newest JAX has no Triton back end, so each kernel is imported only when it runs.
"""

from dataclasses import dataclass
from typing import Any

from jaxtyping import Array

from tpu_serve.backends import xla
from tpu_serve.backends.backend import Backend, Implementation
from tpu_serve.devices.cards import Card
from tpu_serve.operands.kv_cache import FP8_PAIRS, CacheRow
from tpu_serve.operands.weight import FP8, LIMITS


def _grouped_matmul(backend: "GpuBackend", *arguments: Any, **options: Any) -> Array:
    from tpu_serve.pallas_kernels.gpu.grouped_matmul import grouped_matmul

    return grouped_matmul(*arguments, **options, card=backend.card, interpret=backend.interpret)


def _softmax_top_k(backend: "GpuBackend", *arguments: Any, **options: Any) -> tuple[Array, Array]:
    from tpu_serve.pallas_kernels.gpu.softmax_top_k import softmax_top_k

    return softmax_top_k(*arguments, **options, interpret=backend.interpret)


def _sort_by_group(backend: "GpuBackend", *arguments: Any) -> tuple[Array, Array, Array]:
    from tpu_serve.pallas_kernels.gpu.sort_by_group import sort_by_group

    return sort_by_group(*arguments, interpret=backend.interpret)


def _paged_attention(backend: "GpuBackend", *arguments: Any, **options: Any) -> Array:
    from tpu_serve.pallas_kernels.gpu.paged_attention import paged_attention

    return paged_attention(*arguments, **options, card=backend.card, interpret=backend.interpret)


@dataclass(frozen=True, kw_only=True)
class GpuBackend(Backend):
    card: Card
    implementations: tuple[Implementation, ...] = (
        Implementation("grouped_matmul", "Pallas Triton", _grouped_matmul, is_pallas=True),
        Implementation("softmax_top_k", "Pallas Triton", _softmax_top_k, is_pallas=True),
        Implementation("sort_by_group", "Pallas Triton", _sort_by_group, is_pallas=True),
        Implementation("paged_attention", "Pallas Triton", _paged_attention, is_pallas=True),
        *xla.IMPLEMENTATIONS,
    )

    addresses_by_array_size = True  # Pallas picks 32-bit or 64-bit offsets by an array's size

    def __str__(self) -> str:
        return f"Pallas kernels for {self.card.name}" + (", interpreted" if self.interpret else "")

    def input_multiple(self, dtype: str) -> int:
        return 2 if dtype in LIMITS else super().input_multiple(dtype)  # the matmul may read bytes in pairs

    def _holds_bits(self, dtype: str) -> bool:
        return dtype == FP8 and not self.card.has_fp8  # Triton knows no FP8 type on such a card

    def cache_row(self, kv_heads: int, head_dim: int, dtype: str) -> CacheRow:
        row = super().cache_row(kv_heads, head_dim, dtype)
        return CacheRow(row.width // 2, FP8_PAIRS) if dtype == FP8 else row

    def is_fast(self, dtype: str) -> bool:
        return dtype in self.card.fast_8bit

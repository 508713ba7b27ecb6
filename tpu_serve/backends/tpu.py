"""The TPU back end: the Pallas kernels of `pallas_kernels/tpu`, with every array padded to whole tiles.

On a CPU, `kernels="pallas"` runs this back end in the interpreter, with the layouts and the loading path of a TPU.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxtyping import Array

from tpu_serve.backends import xla
from tpu_serve.backends.backend import Backend, Implementation
from tpu_serve.devices.chips import LANES, SUBLANES, Chip
from tpu_serve.operands.kv_cache import CacheRow, KVCache
from tpu_serve.operands.ragged import BlockTable, RaggedBatch
from tpu_serve.operands.weight import FP8, NIBBLES, Scheme
from tpu_serve.pallas_kernels.tpu import experts, grouped_matmul, kv_write, paged_attention


def _grouped_matmul(backend: "TpuBackend", x: Array, *arguments: Any, sources: Array | None, **options: Any) -> Array:
    rows = x if sources is None else x[sources]
    return grouped_matmul.grouped_matmul(rows, *arguments, **options | backend.target)


def _routed_experts(backend: "TpuBackend", *arguments: Any, **options: Any) -> Array:
    return experts.routed_experts(*arguments, **options | backend.target)


def _prepare_write_kv(cache: KVCache, batch: RaggedBatch, block_table: BlockTable, tokens: int) -> kv_write.Patches:
    return kv_write.plan_patches(batch, block_table, tokens, cache.shape[2], cache.dtype)


def _write_kv(backend: "TpuBackend", *arguments: Any) -> KVCache:
    return kv_write.write_kv(*arguments, **backend.target)


def _paged_attention(backend: "TpuBackend", *arguments: Any, **options: Any) -> Array:
    return paged_attention.paged_attention(*arguments, **options | backend.target)


@dataclass(frozen=True)
class TpuBackend(Backend):
    chip: Chip
    implementations: tuple[Implementation, ...] = (
        Implementation("grouped_matmul", "Pallas", _grouped_matmul, is_pallas=True),
        Implementation("routed_experts", "Pallas", _routed_experts, is_pallas=True),
        Implementation("write_kv", "Pallas", _write_kv, _prepare_write_kv, is_pallas=True),
        Implementation("paged_attention", "Pallas", _paged_attention, is_pallas=True),
        *xla.IMPLEMENTATIONS,
    )

    alignment = LANES
    block_table_alignment = paged_attention.TABLE_ALIGNMENT
    max_blocks_per_sequence = paged_attention.MAX_BLOCKS_PER_SEQUENCE

    def __str__(self) -> str:
        return f"Pallas kernels for {self.chip.name}" + (", interpreted" if self.interpret else "")

    @property
    def target(self) -> dict[str, Any]:
        """The arguments that tell each kernel where it runs."""
        return {"chip": self.chip, "interpret": self.interpret}

    def scheme(self, dtype: str, quantize_activations: bool) -> Scheme:
        """FP8 weights that are widened in the kernel are stored in the FP8 type that the chip widens cheaply."""
        is_widened = dtype == FP8 and not quantize_activations
        return Scheme(self.chip.cheap_fp8 if is_widened else dtype, quantize_activations, outputs_first=False)

    def input_multiple(self, dtype: str) -> int:
        return NIBBLES * SUBLANES if dtype == "int4" else 1

    def _holds_bits(self, dtype: str) -> bool:
        return False

    def cache_row(self, kv_heads: int, head_dim: int, dtype: str) -> CacheRow:
        row = super().cache_row(kv_heads, head_dim, dtype)
        return row._replace(dtype=self.chip.cheap_fp8) if dtype == FP8 else row

    def min_block_size(self, cache_dtype: str) -> int:
        return kv_write.tile_rows(cache_dtype)

    @property
    def bucket_sizes(self) -> Sequence[int]:
        return [16 * 2**i for i in range(28)]

    @property
    def loads_in_place(self) -> bool:
        return False

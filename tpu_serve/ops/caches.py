"""The kinds of state that a layer can keep for each sequence.

A layer declares its kind as a `CacheSpec`. Layers with equal specs share one array on the devices, one block table, and
one manager in the scheduler. Nothing else in the planner, the scheduler or the batch depends on the kind.
"""

from dataclasses import dataclass
from typing import Any, Protocol

from jax.sharding import Mesh

from tpu_serve.backends.backend import Backend
from tpu_serve.scheduling.cache_manager import CacheManager, FullAttentionManager
from tpu_serve.sharding.mesh import sharded


@dataclass(frozen=True)
class CacheSize:
    """How much the caches hold. All kinds share it."""

    block_size: int
    num_blocks: int  # in a cache that keeps every token
    max_model_len: int
    max_sequences: int

    @property
    def tokens(self) -> int:
        return self.num_blocks * self.block_size

    @property
    def blocks_per_sequence(self) -> int:
        return -(-self.max_model_len // self.block_size)


class CacheSpec(Protocol):
    """One kind of cache. It must be hashable, and equal for the layers that can share an array."""

    def abstract(self, mesh: Mesh, layers: int, size: CacheSize, dtype: str, backend: Backend) -> Any:
        """Returns the abstract arrays for that many layers. Their bytes must be a linear function of `size.tokens`.

        A constant term is allowed, for state whose size does not depend on the context.
        """

    def table_entries(self, size: CacheSize) -> int:
        """Returns how many entries one sequence needs in the block table."""

    def manager(self, size: CacheSize) -> CacheManager:
        """Returns a new manager, which hands out this cache's blocks on the host."""


@dataclass(frozen=True)
class FullAttentionSpec:
    """A paged cache of every token's keys and values, split over the devices by head."""

    kv_heads: int  # on each device
    head_dim: int

    def abstract(self, mesh: Mesh, layers: int, size: CacheSize, dtype: str, backend: Backend) -> Any:
        row = backend.cache_row(self.kv_heads, self.head_dim, dtype)
        return sharded(mesh, (layers, size.num_blocks, size.block_size, row.width), row.dtype, split_axis=3)

    def table_entries(self, size: CacheSize) -> int:
        return size.blocks_per_sequence

    def manager(self, size: CacheSize) -> CacheManager:
        return FullAttentionManager(size.num_blocks, size.block_size)

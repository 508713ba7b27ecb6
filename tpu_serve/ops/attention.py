"""The attention operations: causal over a paged KV cache for text, and bidirectional for images."""

from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Float32, Int32, PRNGKeyArray

from tpu_serve.backends.backend import Backend
from tpu_serve.backends.reference import REFERENCES
from tpu_serve.config import EngineConfig
from tpu_serve.operands.kv_cache import KVCache, from_rows, storage_scale, to_rows
from tpu_serve.operands.ragged import BlockTable, RaggedBatch, round_up
from tpu_serve.operands.weight import FP8
from tpu_serve.ops.caches import FullAttentionSpec
from tpu_serve.ops.operation import (
    Check,
    CheckSizes,
    Context,
    Cost,
    Errors,
    Kernel,
    Operation,
    Workload,
    relative_error,
)
from tpu_serve.pallas_kernels.tpu.paged_attention import CHUNK_TOKENS, FETCH_TOKENS, TABLE_ALIGNMENT

# The check's batch has decodes, a draft, a prefill chunk and an unused entry, which cross the kernels' tile edges. It
# has more sequences than the TPU kernel keeps block table rows. The first one's length is chosen by `_check_batch`.
CHECK_QUERIES = (1, 1, 4, 150, 1, 1, 1, 0)
CHECK_LATER_LENGTHS = (1, CHUNK_TOKENS + 2, CHUNK_TOKENS + 190, 7, 40, 3, 0)
CHECK_SLOTS = (3, 6, 1, 4, 7, 2, 5, 0)
BEYOND_32_BITS = 2**32 + 2**28  # an offset into the cache, in elements

Heads = Float[Array, "rows heads head_dim"]


class AttentionMetadata(NamedTuple):
    """What paged attention needs to know of a step. It is the same in every layer."""

    batch: RaggedBatch
    block_table: BlockTable
    destinations: Any  # where the step's keys and values go, in the form that the back end's write wants


class PagedAttention(Operation):
    """Writes the step's keys and values into the cache in place, and then attends over the cache.

    All writes come before any read, so a sequence may attend to blocks that another one fills in the same step.
    """

    cache_scales: Float32[Array, "*layers 2 kv_heads"] | None  # an FP8 cache holds keys and values divided by these
    kv_heads: int = struct.field(pytree_node=False)  # on each device
    group: int = struct.field(pytree_node=False)  # the query heads for each KV head
    head_dim: int = struct.field(pytree_node=False)
    scale: float = struct.field(pytree_node=False)

    @property
    def cache_spec(self) -> FullAttentionSpec:
        return FullAttentionSpec(self.kv_heads, self.head_dim)

    def prepare(
        self, cache: KVCache, batch: RaggedBatch, block_table: BlockTable, tokens: int, backend: Backend
    ) -> AttentionMetadata:
        destinations = backend.prepare_write_kv(cache, batch, block_table, tokens)
        # The barrier keeps XLA from sinking this work into the loop over the layers.
        return AttentionMetadata(batch, block_table, jax.lax.optimization_barrier(destinations))

    def __call__(
        self,
        queries: Float[Array, "tokens kv_heads group head_dim"],
        keys: Float[Array, "tokens kv_heads head_dim"],
        values: Float[Array, "tokens kv_heads head_dim"],
        cache: KVCache,
        layer: Int32[Array, ""],
        metadata: AttentionMetadata,
        backend: Backend,
    ) -> tuple[Float[Array, "tokens kv_heads group head_dim"], KVCache]:
        """The scales of an FP8 cache are folded into the queries and the output, so the kernels never see them."""
        if (scales := self.cache_scales) is not None:
            keys, values = keys / scales[0, :, None], values / scales[1, :, None]
            key_scales, value_scales = scales[..., None, None] * storage_scale(cache)
            queries = (queries * key_scales).astype(queries.dtype)
        cache = backend.write_kv(to_rows(keys, values, cache), cache, layer, metadata.destinations)
        out = backend.paged_attention(queries, cache, layer, metadata.batch, metadata.block_table, scale=self.scale)
        return out if scales is None else (out * value_scales).astype(out.dtype), cache

    def cost(self, workload: Workload, backend: Backend, config: EngineConfig) -> Cost:
        row = backend.cache_row(self.kv_heads, self.head_dim, config.cache_dtype)
        return Cost(
            bytes_read=workload.sequences * workload.context_length * row.width * jnp.dtype(row.dtype).itemsize,
            flops=4 * workload.tokens * workload.context_length * self.kv_heads * self.group * self.head_dim,
        )

    def kernels(self, backend: Backend, config: EngineConfig) -> Iterator[Kernel]:
        name = f"{backend.implementation('paged_attention')}" + ", write_kv" * _has_write_kernel(backend)
        reason = "the cache follows dtype" if config.kv_cache_dtype == "auto" else "kv_cache_dtype is set"
        yield Kernel("attention", name, f"{config.cache_dtype} cache by {config.activation_dtype} queries", reason)

    def checks(self, backend: Backend, config: EngineConfig, sizes: CheckSizes) -> Iterator[Check]:
        if backend.implementation("paged_attention").is_pallas:
            heads = f"{self.kv_heads} x {self.group} heads of {self.head_dim}, {config.cache_dtype} cache"
            name = f"paged_attention{' and write_kv' * _has_write_kernel(backend)} ({heads})"
            yield Check(name, partial(self._compare, backend, config, sizes))

    def _compare(self, backend: Backend, config: EngineConfig, sizes: CheckSizes, key: PRNGKeyArray) -> Errors:
        batch, table, num_blocks = _check_batch(sizes, backend)
        tokens, heads = sum(CHECK_QUERIES) + 8, (self.kv_heads, self.head_dim)
        row, keys = backend.cache_row(*heads, config.cache_dtype), jax.random.split(key, 3)
        old = jax.random.normal(keys[0], (2, 2 * num_blocks * sizes.block_size, *heads))
        cache = to_rows(old[0], old[1], jnp.zeros(row.width, row.dtype)).reshape(2, num_blocks, sizes.block_size, -1)
        queries = jax.random.normal(
            keys[1], (tokens, self.kv_heads, self.group, self.head_dim), config.activation_dtype
        )
        new = jax.random.normal(keys[2], (2, tokens, *heads), config.activation_dtype)
        queries, new, cache, batch, table = jax.lax.optimization_barrier((queries, new, cache, batch, table))
        scales = jnp.full((2, self.kv_heads), 0.75) if config.cache_dtype == FP8 else None
        attention = self.replace(cache_scales=scales, scale=self.head_dim**-0.5)

        def attend(backend: Backend, layers_before: int) -> tuple[Array, Array]:
            deep, layer = jnp.pad(cache, [(layers_before, 0), (0, 0), (0, 0), (0, 0)]), jnp.int32(layers_before + 1)
            metadata = attention.prepare(deep, batch, table, tokens, backend)
            out, written = attention(queries, new[0], new[1], deep, layer, metadata, backend)
            return out[: sum(CHECK_QUERIES)], jnp.stack(
                from_rows(written[layers_before:].reshape(-1, row.width), *heads)
            )

        offset = min(sizes.cache_rows * row.width, BEYOND_32_BITS) if backend.addresses_by_array_size else 0
        got, got_cache = attend(backend, offset // cache[0].size)
        want, want_cache = attend(backend.preferring(*REFERENCES), 0)
        # A wrong write also spoils the attention, so it is listed first.
        return OrderedDict(write_kv=relative_error(got_cache, want_cache), paged_attention=relative_error(got, want))


class FullAttention(Operation):
    """Bidirectional attention among an image's patches."""

    def __call__(self, queries: Heads, keys: Heads, values: Heads, context: Context) -> Heads:
        return context.backend.full_attention(queries, keys, values, context.num_tokens[0])

    def kernels(self, backend: Backend, config: EngineConfig) -> Iterator[Kernel]:
        name = str(backend.implementation("full_attention"))
        yield Kernel("vision attention", name, config.activation_dtype, "it has no kernel of its own")


def _has_write_kernel(backend: Backend) -> bool:
    return backend.implementation("write_kv").is_pallas


def _check_batch(sizes: CheckSizes, backend: Backend) -> tuple[RaggedBatch, BlockTable, int]:
    """Returns the check's batch, a block table that scatters it over the cache, and the number of blocks.

    The first sequence needs several fetches of keys and, if a real one can, several DMAs of its block table row.
    """
    longest = max(FETCH_TOKENS + 9, min(TABLE_ALIGNMENT * sizes.block_size * 5 // 4, sizes.max_model_len))
    lengths = (longest, *CHECK_LATER_LENGTHS)
    counts = np.array([-(-length // sizes.block_size) for length in lengths])
    rows = np.zeros((len(counts), 1, round_up(counts.max(), backend.block_table_alignment)), np.int32)
    rows[np.arange(rows.shape[2]) < counts[:, None, None]] = np.random.default_rng(0).permutation(counts.sum())
    batch = RaggedBatch(*map(jnp.array, (np.cumsum([0, *CHECK_QUERIES]), lengths, CHECK_SLOTS)))
    return batch, jnp.array(rows[np.argsort(CHECK_SLOTS)]), int(counts.sum())

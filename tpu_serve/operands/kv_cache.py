"""How keys and values lie in the KV cache.

A row of the cache is one token. For each KV head it holds the key, then the value, then any padding that the back end
wants. The exception is FP8 for the Triton kernels, which cannot address single bytes in caches of some sizes: there,
each 16-bit word pairs one element of the key with the same element of the value.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from tpu_serve.operands.weight import FP8, LIMITS, reinterpret

KVCache = Shaped[Array, "layers blocks block_size width"]

FP8_PAIRS = "int16"
ELEMENT_DTYPES = {"uint16": "bfloat16", "uint8": FP8, FP8_PAIRS: FP8}  # what a buffer of integers really holds
FP8_UNITS = {FP8: 1, "float8_e4m3b11fnuz": 16}  # the same bits are worth this many times more as e4m3fn


class CacheRow(NamedTuple):
    width: int
    dtype: str  # the buffer's type


def storage_scale(cache: KVCache) -> int:
    """Returns the factor by which the stored keys and values are smaller than the real ones."""
    return FP8_UNITS.get(_element_dtype(cache), 1)


def to_rows(
    keys: Float[Array, "tokens kv_heads head_dim"], values: Float[Array, "tokens kv_heads head_dim"], cache: KVCache
) -> Shaped[Array, "tokens width"]:
    """Packs keys and values into rows of the cache. In FP8 they saturate, and are divided by `storage_scale`."""
    (tokens, kv_heads, head_dim), element = keys.shape, _element_dtype(cache)
    if element in FP8_UNITS:
        keys, values = (jnp.clip(x, -LIMITS[FP8], LIMITS[FP8]) / FP8_UNITS[element] for x in (keys, values))
    if cache.dtype == FP8_PAIRS:
        return reinterpret(jnp.stack([keys, values], axis=-1).astype(element), FP8_PAIRS).reshape(tokens, -1)
    padding = jnp.zeros((tokens, kv_heads, cache.shape[-1] // kv_heads - 2 * head_dim), keys.dtype)
    rows = jnp.concatenate([keys, values, padding], axis=-1).reshape(tokens, -1)
    return reinterpret(rows.astype(element), cache.dtype)


def from_rows(
    rows: Shaped[Array, "tokens width"], kv_heads: int, head_dim: int
) -> tuple[Float[Array, "tokens kv_heads head_dim"], Float[Array, "tokens kv_heads head_dim"]]:
    """Unpacks rows of the cache into the keys and values as they are stored."""
    heads = reinterpret(rows.reshape(len(rows), kv_heads, -1), _element_dtype(rows))
    if rows.dtype == FP8_PAIRS:
        return heads[..., 0], heads[..., 1]
    return heads[..., :head_dim], heads[..., head_dim : 2 * head_dim]


def _element_dtype(buffer: Any) -> str:
    return ELEMENT_DTYPES.get(buffer.dtype.name, buffer.dtype.name)

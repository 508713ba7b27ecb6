"""The KV cache's rows. One is a token: for each KV head its key, then its value, then any padding for the back end.

In FP8 for Triton, a key and a value share each 16-bit word, since it cannot address bytes in pools of some sizes.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from tpu_serve.backends.backend import Backend
from tpu_serve.operands.ragged import round_up
from tpu_serve.operands.weight import FP8, LIMITS, reinterpret
from tpu_serve.pallas_kernels.tpu import kv_write

Pool = Shaped[Array, "layers pages page_size width"]

PAIRS = "int16"
ELEMENTS = {"uint16": "bfloat16", "uint8": FP8, PAIRS: FP8}  # of the buffers that hold bits
UNITS = {FP8: 1, "float8_e4m3b11fnuz": 16}  # e4m3fn's values are these times the type's own


class Row(NamedTuple):
    width: int
    dtype: str  # of the buffer


def pool_row(kv_heads: int, head_dim: int, dtype: str, backend: Backend) -> Row:
    width = kv_heads * round_up(2 * head_dim, backend.alignment)
    if dtype != FP8:
        return Row(width, backend.buffer_dtype(dtype))
    if backend.kernels == "pallas" and backend.chip:
        return Row(width, backend.chip.cheap_fp8)
    return Row(width // 2, PAIRS) if backend.kernels == "triton" else Row(width, "uint8")


def least_page_size(dtype: str, backend: Backend) -> int | None:
    """If the kernels need a power of two."""
    return kv_write.tile_rows(dtype) if backend.kernels == "pallas" else None


def unit_of(pool: Pool) -> int:
    return UNITS.get(_element(pool), 1)


def to_rows(
    keys: Float[Array, "tokens kv_heads head_dim"], values: Float[Array, "tokens kv_heads head_dim"], pool: Pool
) -> Shaped[Array, "tokens width"]:
    """FP8 saturates. What is stored is worth `unit_of` times less."""
    (tokens, kv_heads, head_dim), element = keys.shape, _element(pool)
    if element in UNITS:
        keys, values = (jnp.clip(each, -LIMITS[FP8], LIMITS[FP8]) / UNITS[element] for each in (keys, values))
    if pool.dtype == PAIRS:
        return reinterpret(jnp.stack([keys, values], axis=-1).astype(element), PAIRS).reshape(tokens, -1)
    padding = jnp.zeros((tokens, kv_heads, pool.shape[-1] // kv_heads - 2 * head_dim), keys.dtype)
    rows = jnp.concatenate([keys, values, padding], axis=-1).reshape(tokens, -1)
    return reinterpret(rows.astype(element), pool.dtype)


def from_rows(
    rows: Shaped[Array, "tokens width"], kv_heads: int, head_dim: int
) -> tuple[Float[Array, "tokens kv_heads head_dim"], Float[Array, "tokens kv_heads head_dim"]]:
    heads = reinterpret(rows.reshape(len(rows), kv_heads, -1), _element(rows))
    if rows.dtype == PAIRS:
        return heads[..., 0], heads[..., 1]
    return heads[..., :head_dim], heads[..., head_dim : 2 * head_dim]


def _element(buffer: Any) -> str:
    return ELEMENTS.get(buffer.dtype.name, buffer.dtype.name)

"""From stored words to the type that is multiplied, exactly, and avoiding a card's slow general conversions."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32, Shaped

from tpu_serve.devices.cards import Card
from tpu_serve.operands.weight import FP8, NIBBLES, reinterpret

Tile = Shaped[Array, "columns words"]


def unpack(words: Tile, stored: str, dtype: Any, card: Card) -> list[Tile]:
    """A tile for each place in a word."""
    if stored == "int4":
        return [_nibble(words, place).astype(dtype) for place in range(NIBBLES)]
    planes = [words.astype(jnp.int8), (words >> 8).astype(jnp.int8)] if words.dtype == jnp.int16 else [words]
    if stored == FP8:
        planes = [reinterpret(plane, stored) if card.has_fp8 else _fp8_by_bits(plane) for plane in planes]
        planes = [plane if plane.dtype == dtype else plane.astype(jnp.float32) for plane in planes]
    return [plane.astype(dtype) for plane in planes]


def _nibble(words: Int32[Array, "*shape"], place: int) -> Float32[Array, "*shape"]:
    """With its sign bit flipped, it is 8 more. It is laid into the mantissa of a float in which that bit is worth 8."""
    words, shift = words >> 16 if place >= 4 else words, 4 * (place % 4)
    base = np.float32(2 ** (23 - shift) + 8)
    return reinterpret((words & 0xF << shift) ^ int(base.view(np.int32)), jnp.float32) - base


def _fp8_by_bits(codes: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Moved to float16's fields, the sign, exponent and mantissa are worth 1/256, subnormals included."""
    return reinterpret(reinterpret(codes, jnp.int8).astype(jnp.int16) << 7 & ~0x4000, jnp.float16) * 256

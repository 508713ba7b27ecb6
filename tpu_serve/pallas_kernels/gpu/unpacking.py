"""Converts stored words exactly to the type that is multiplied, avoiding the GPU's slow general conversions."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32, Shaped

from tpu_serve.devices.cards import Card
from tpu_serve.operands.weight import FP8, NIBBLES, reinterpret

Tile = Shaped[Array, "columns words"]


def unpack(words: Tile, stored: str, dtype: Any, card: Card) -> list[Tile]:
    """Returns one plane for each position in a word: a tile of the values at that position, in `dtype`."""
    if stored == "int4":
        return [_nibble(words, place).astype(dtype) for place in range(NIBBLES)]
    planes = [words.astype(jnp.int8), (words >> 8).astype(jnp.int8)] if words.dtype == jnp.int16 else [words]
    if stored == FP8:
        planes = [reinterpret(plane, stored) if card.has_fp8 else _fp8_by_bits(plane) for plane in planes]
        planes = [plane if plane.dtype == dtype else plane.astype(jnp.float32) for plane in planes]
    return [plane.astype(dtype) for plane in planes]


def _nibble(words: Int32[Array, "*shape"], place: int) -> Float32[Array, "*shape"]:
    """Returns the signed int4 at position `place` of each word, as a float.

    Flipping the nibble's sign bit adds 8 to it. The nibble is placed in the mantissa of a float in which that bit is
    worth 8, and subtracting the float's base and the 8 leaves the value.
    """
    words, shift = words >> 16 if place >= 4 else words, 4 * (place % 4)
    base = np.float32(2 ** (23 - shift) + 8)
    return reinterpret((words & 0xF << shift) ^ int(base.view(np.int32)), jnp.float32) - base


def _fp8_by_bits(codes: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Converts FP8 codes to float16, for a GPU without FP8 instructions.

    Moving the sign, exponent and mantissa into float16's fields gives 1/256 of the value, subnormals included.
    """
    return reinterpret(reinterpret(codes, jnp.int8).astype(jnp.int16) << 7 & ~0x4000, jnp.float16) * 256

"""Conversions between the numbers in a file and those on a device. Only `quantize` and narrowing a float lose any."""

import numpy as np
from jaxtyping import Float, Float32, Int8, Int32, Shaped

from tpu_serve.operands.weight import LIMITS, NIBBLES

Values = Shaped[np.ndarray, "outputs inputs"]
Scales = Float32[np.ndarray, "outputs blocks"]


def quantize(weights: Float[np.ndarray, "outputs inputs"], dtype: str) -> tuple[Values, Scales]:
    """Symmetric, with a scale for each output."""
    wide = weights.astype(np.float32)
    scales = np.maximum(np.maximum(wide.max(axis=1), -wide.min(axis=1)), 1e-30)[:, None] / np.float32(LIMITS[dtype])
    with np.errstate(invalid="ignore"):  # the caller refuses scales that are not finite
        wide /= scales
        return (np.rint(wide, out=wide) if dtype == "int8" else wide).astype(dtype), scales


def pack_nibbles(values: Int8[np.ndarray, "outputs inputs"]) -> Int32[np.ndarray, "outputs words"]:
    codes = np.zeros((len(values), -(-values.shape[1] // NIBBLES) * NIBBLES), np.uint8)
    codes[:, : values.shape[1]] = values.view(np.uint8) & 15
    pairs = codes.view(np.uint16)
    return (pairs | pairs >> 4).astype(np.uint8).view(np.int32)


def copy(target: Values, values: Values) -> None:
    """numpy moves the narrow floats one at a time, but their bits a row at a time."""
    if target.dtype == values.dtype:
        target, values = (array.view(f"u{target.itemsize}") for array in (target, values))
    elif values.itemsize == 1 and target.itemsize > 1:
        values = values.astype(np.float32)  # there is no direct cast between every two narrow types
    target[...] = values


def has_fp8_nan(values: Values) -> bool:
    return bool((values.view(np.uint8) | 0x80).max(initial=0) == 0xFF)


def to_e4m3b11(values: Values, scales: Scales) -> tuple[Values, Scales]:
    """The bytes of e4m3fn, read with an exponent bias of 11, are worth exactly 1/16. Only -0 has no counterpart."""
    codes = values.view(np.uint8)
    return np.where(codes == 0x80, np.uint8(0), codes).view("float8_e4m3b11fnuz"), scales * 16

"""Conversions between the numbers in a file and those on a device. Only `quantize` and narrowing a float lose any."""

import numpy as np
from jaxtyping import Float, Float32, Shaped

from tpu_serve.weight import LIMITS

Values = Shaped[np.ndarray, "outputs inputs"]
Scales = Float32[np.ndarray, " outputs"]


def quantize(weights: Float[np.ndarray, "outputs inputs"], dtype: str) -> tuple[Values, Scales]:
    """Symmetric, with a scale for each output."""
    wide = weights.astype(np.float32)
    scales = np.maximum(np.maximum(wide.max(axis=1), -wide.min(axis=1)), 1e-30) / np.float32(LIMITS[dtype])
    with np.errstate(invalid="ignore"):  # the caller refuses scales that are not finite
        wide /= scales[:, None]
        return (np.rint(wide, out=wide) if dtype == "int8" else wide).astype(dtype), scales


def has_fp8_nan(values: Values) -> bool:
    return bool((values.view(np.uint8) | 0x80).max(initial=0) == 0xFF)


def to_e4m3b11(values: Values, scales: Scales) -> tuple[Values, Scales]:
    """The bytes of e4m3fn, read with an exponent bias of 11, are worth exactly 1/16. Only -0 has no counterpart."""
    codes = values.view(np.uint8)
    return np.where(codes == 0x80, np.uint8(0), codes).view("float8_e4m3b11fnuz"), scales * 16

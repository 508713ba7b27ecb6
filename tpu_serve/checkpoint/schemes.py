"""Chooses the one form on the devices that holds all of a matrix's pieces exactly, and its arithmetic."""

import math
from collections.abc import Set
from dataclasses import dataclass, replace

from tpu_serve.backends.backend import Backend
from tpu_serve.checkpoint.files.tensors import FLOATS
from tpu_serve.checkpoint.formats.encoding import Encoding
from tpu_serve.config import EngineConfig
from tpu_serve.devices.chips import LANES
from tpu_serve.errors import CheckpointError
from tpu_serve.models.weight_specs import MatrixSpec
from tpu_serve.operands.ragged import round_up
from tpu_serve.operands.weight import FP8, LIMITS, NIBBLES, QUANTIZED_ON_LOAD, Scheme


@dataclass(frozen=True)
class Storage:
    scheme: Scheme
    buffer_dtype: str
    outputs: int  # on each device, with the padding
    inputs: int
    blocks: int  # scales for each output; 0 if there are none
    has_zeros: bool


def choose_storage(
    spec: MatrixSpec, kinds: Set[Encoding | str], on_load: str | None, config: EngineConfig, backend: Backend
) -> Storage:
    """`kinds` has each quantized piece's encoding, and each plain one's type."""
    encodings = [kind for kind in kinds if isinstance(kind, Encoding)]
    dtypes, exact = {kind.dtype if isinstance(kind, Encoding) else kind for kind in kinds}, config.dtype == "float32"
    why_wide = None
    if not encodings:
        why_wide = "quantization is for the weights only, unless quantize_activations is set"
    elif not all(encoding.meant_for_8bit_activations for encoding in encodings):
        why_wide = "the checkpoint was made for wide activations"
    if on_load and spec.role == "projection":
        dtype = QUANTIZED_ON_LOAD[on_load]
    elif dtypes <= {"int4", "int8"} or dtypes == {FP8}:
        dtype = max(dtypes)
    else:  # bfloat16 holds every narrower value exactly, so it can also join pieces of different formats
        dtype = "float32" if exact and dtypes & {"float16", "float32"} else "bfloat16"

    has_zeros, block = not all(encoding.symmetric for encoding in encodings), _block(spec, encodings)
    whole_words = NIBBLES if block or has_zeros else 1
    inputs = round_up(spec.inputs.width, math.lcm(block or 1, whole_words, backend.input_multiple(dtype)))
    blocks = inputs // block if block else int(bool(encodings) or dtype in LIMITS)

    fits_kernel = not has_zeros and not (block or 0) % LANES
    narrow, reason = _activations(dtype, fits_kernel, why_wide, config, backend)
    scheme = Scheme(dtype, outputs_first=True) if spec.role == "embedding" else backend.scheme(dtype, narrow)
    if scheme.dtype != dtype:
        reason += "; the same values are held as e4m3b11, which it widens faster"
    elif encodings and dtype in FLOATS:
        reason = "its parts are stored in different formats, so they are widened"
    outputs = round_up(
        sum(part.shard.width for part in spec.parts), 1 if spec.role == "embedding" else backend.alignment
    )
    return Storage(
        replace(scheme, reason=reason), backend.buffer_dtype(scheme.dtype), outputs, inputs, blocks, has_zeros
    )


def _activations(
    dtype: str, fits_kernel: bool, why_wide: str | None, config: EngineConfig, backend: Backend
) -> tuple[bool, str]:
    """Whether activations are quantized to the weights' type, and why. `why_wide` is a reason not to by default."""
    if dtype not in LIMITS:
        return False, "4-bit weights are widened in the kernel" if dtype == "int4" else "the weights are not quantized"
    if not fits_kernel:
        return False, f"8-bit activations need weights without zero points, in blocks of a multiple of {LANES}"
    if config.quantize_activations is not None:
        return config.quantize_activations, f"quantize_activations is {str(config.quantize_activations).lower()}"
    if config.dtype == "float32":
        return False, "float32 is the exact mode"
    if why_wide:
        return False, why_wide
    return backend.is_fast(dtype), backend.rate_of(dtype)


def _block(spec: MatrixSpec, encodings: list[Encoding]) -> int | None:
    """Where a device's inputs begin within a stored block, ours are smaller, and repeat its scale."""
    sizes = [size for encoding in encodings if (size := encoding.block[1]) and size < spec.inputs.size]
    if not sizes:
        return None
    block = math.gcd(*sizes, *(span.start for span in spec.inputs.spans or () if span))
    if block % NIBBLES:
        name = spec.parts[0].places[0].name.format(expert=0)
        raise CheckpointError(f"{name} has scales for runs of {block} inputs, but kernels need a multiple of {NIBBLES}")
    return block

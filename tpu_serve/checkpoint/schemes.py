"""Chooses the one form on the devices that holds all of a matrix's pieces exactly, and its arithmetic."""

import math
from collections.abc import Set
from dataclasses import dataclass

from tpu_serve.checkpoint.formats.encoding import FP8, Encoding
from tpu_serve.chips import LANES
from tpu_serve.config import EngineConfig
from tpu_serve.errors import CheckpointError
from tpu_serve.ops.backend import Backend
from tpu_serve.pallas_kernels.ragged import round_up
from tpu_serve.sharding.specs import MatrixSpec
from tpu_serve.weight import LIMITS, NIBBLES, Scheme

QUANTIZED_ON_LOAD = {"int8": "int8", "fp8": FP8}
SUBLANES = 8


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
    meant_for_8bit = all(encoding.meant_for_8bit_activations for encoding in encodings)
    if on_load and spec.role == "projection":
        dtype = QUANTIZED_ON_LOAD[on_load]
    elif dtypes <= {"int4", "int8"} or dtypes == {FP8}:
        dtype = max(dtypes)
    else:  # bfloat16 holds every narrower value exactly, so it can also join pieces of different formats
        dtype = "float32" if exact and dtypes & {"float16", "float32"} else "bfloat16"

    has_zeros, block = not all(encoding.symmetric for encoding in encodings), _block(spec, encodings)
    inputs = spec.inputs.width
    if block or has_zeros or dtype == "int4":
        whole_words = NIBBLES * SUBLANES if dtype == "int4" and backend.kernels == "pallas" else NIBBLES
        inputs = round_up(inputs, math.lcm(block or 1, whole_words))
    blocks = inputs // block if block else int(bool(encodings) or dtype in LIMITS)

    wanted = config.quantize_activations
    if wanted is None:
        wanted = meant_for_8bit and not exact and backend.is_fast(dtype)
    possible = dtype in LIMITS and not has_zeros and not (block or 0) % LANES
    scheme = (
        Scheme(dtype, outputs_first=True) if spec.role == "embedding" else backend.scheme(dtype, wanted and possible)
    )
    outputs = round_up(
        sum(part.share.width for part in spec.parts), 1 if spec.role == "embedding" else backend.alignment
    )
    return Storage(scheme, backend.buffer_dtype(scheme.dtype), outputs, inputs, blocks, has_zeros)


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

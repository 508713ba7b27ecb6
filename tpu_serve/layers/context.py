"""What all the layers of one step share."""

from dataclasses import dataclass
from typing import Any

from jaxtyping import Array, Float, Int32

from tpu_serve.backends.backend import Backend
from tpu_serve.layers.rope import Rotation
from tpu_serve.operands.ragged import RaggedBatch
from tpu_serve.operands.weight import Weight
from tpu_serve.ops.attention import Writes
from tpu_serve.ops.matmul import grouped_matmul


@dataclass(frozen=True)
class Context:
    backend: Backend
    batch: RaggedBatch
    rows_in_use: Int32[Array, " 1"]
    writes: Writes
    rotation: Rotation

    def linear(
        self, x: Float[Array, "tokens inputs"], weight: Weight, *, gated: bool = False, out_dtype: Any = None
    ) -> Float[Array, "tokens outputs"]:
        """Padding tokens are skipped, and come out undefined."""
        return grouped_matmul(x, weight, self.rows_in_use, self.backend, gated=gated, out_dtype=out_dtype)

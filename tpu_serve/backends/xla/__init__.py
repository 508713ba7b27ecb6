"""Every operation in plain JAX, tiled so that it is fit to serve.

These implementations run on any device and accept any back end's layouts, so each back end lists them last.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tpu_serve.backends.backend import Backend, Implementation
from tpu_serve.backends.xla import attention, experts, matmul
from tpu_serve.operands.weight import Weight

IMPLEMENTATIONS = (
    Implementation("grouped_matmul", "XLA", matmul.grouped_matmul),
    Implementation("routed_experts", "XLA", experts.routed_experts, is_composite=True),
    Implementation("softmax_top_k", "XLA", experts.softmax_top_k),
    Implementation("sort_by_group", "XLA", experts.sort_by_group),
    Implementation("write_kv", "XLA", attention.write_kv, attention.prepare_write_kv),
    Implementation("paged_attention", "XLA", attention.paged_attention),
    Implementation("full_attention", "XLA", attention.full_attention),
)


@dataclass(frozen=True)
class XlaBackend(Backend):
    implementations: tuple[Implementation, ...] = IMPLEMENTATIONS

    def __str__(self) -> str:
        return "XLA kernels"

    def workspace_bytes(self, weights: Sequence[Weight]) -> int:
        """XLA widens a whole matrix before it multiplies, and may copy the stacks of zero points."""
        largest = max(weight.inputs * weight.outputs for weight in weights)
        return 4 * (largest + sum(weight.zeros.size for weight in weights if weight.zeros is not None))

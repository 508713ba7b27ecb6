"""Upper estimates of the memory that a program needs beyond its weights and state. `plan --compile` checks them."""

from typing import Any

import jax
import jax.numpy as jnp

from tpu_serve.backends.backend import Backend
from tpu_serve.layers.decoder import Decoder
from tpu_serve.layers.feed_forward import Moe
from tpu_serve.models.family import Family
from tpu_serve.operands.weight import weights_in
from tpu_serve.runner.capacity import StepLimits
from tpu_serve.runner.images import ImageConfig
from tpu_serve.sharding.mesh import local_part
from tpu_serve.sharding.rules import ShardingRules

SMALL_THINGS = 2**26  # page tables, indexes and the compiler's rounding, whatever the model's size


def step_scratch(family: Family, rules: ShardingRules, backend: Backend, limits: StepLimits, weights: Decoder) -> int:
    """A few float32 copies of the largest temporaries: a layer's widest rows, and the logits."""

    def widest(tree: Any) -> int:
        own = jax.tree.map(local_part, weights_in(tree))
        return max((max(matrix.inputs, matrix.outputs) for matrix in own), default=0)

    mixtures = [stack.feed_forward for stack in weights.blocks if isinstance(stack.feed_forward, Moe)]
    of_experts = family.rows_per_token * widest([(moe.gate_up, moe.down) for moe in mixtures])
    values = 3 * limits.tokens * (max(of_experts, widest(weights.blocks)) + 2 * family.hidden_size)
    if weights.head:
        values += 10 * limits.logit_rows * rules.vocabulary(family.vocab_size).width
    if backend.kernels == "xla":  # which widen a whole matrix before they multiply, and may copy stacks of zero points
        matrices = jax.tree.map(local_part, weights_in((weights.blocks, weights.head)))
        values += max(matrix.inputs * matrix.outputs for matrix in matrices)
        values += sum(matrix.zeros.size for matrix in matrices if matrix.zeros is not None)
    return 4 * values + SMALL_THINGS


def encoder_scratch(image_config: ImageConfig, tokens: int, devices: int, dtype: str) -> int:
    """Likewise, for an image: some rows of a patch's width, this device's hidden units, and the features."""
    vision = image_config.vision
    of_patch = 10 * vision.hidden_size + 2 * (vision.intermediate_size + 3 * vision.hidden_size) // devices
    of_token = vision.spatial_merge_size**2 * of_patch + 2 * image_config.levels * vision.out_hidden_size
    return tokens * of_token * jnp.dtype(dtype).itemsize + SMALL_THINGS

"""The vision tower as a program of its own. One serves every image up to its size, whatever the shape."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32, UInt8

from tpu_serve.layers.vision import VisionTower
from tpu_serve.runner.images import ImageConfig
from tpu_serve.runner.plan import Plan
from tpu_serve.sharding.mesh import map_over, sharded


def encoder_inputs(
    plan: Plan, image_config: ImageConfig, bucket: int
) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    """The patches, and how many there are down and across."""
    vision, mesh = image_config.vision, plan.stages[-1].mesh
    patches = sharded(mesh, (bucket * vision.spatial_merge_size**2, 3 * vision.patch_size**2), jnp.uint8)
    return patches, sharded(mesh, [2], jnp.int32)


def compile_encoder(plan: Plan, image_config: ImageConfig, bucket: int) -> jax.stages.Compiled:
    stage, processor = plan.stages[-1], image_config.processor
    arguments = (stage.weights.vision, *encoder_inputs(plan, image_config, bucket))
    mean, deviation = (np.array(values, np.float32)[:, None] for values in (processor.image_mean, processor.image_std))

    def encode(
        tower: VisionTower, patches: UInt8[Array, "patches values"], grid: Int32[Array, " 2"]
    ) -> Float[Array, "levels tokens hidden"]:
        pixels = (patches.reshape(len(patches), 3, -1) * processor.rescale_factor - mean) / deviation
        return tower(pixels.astype(plan.dtype), grid, plan.backend)

    return map_over(stage.mesh, encode, arguments).lower().compile()


def cut_patches(
    pixels: UInt8[np.ndarray, "height width 3"], image_config: ImageConfig, bucket: int
) -> UInt8[np.ndarray, "_ _"]:
    side, merge = image_config.vision.patch_size, image_config.vision.spatial_merge_size
    squares = pixels.reshape(len(pixels) // image_config.token_side, merge, side, -1, merge, side, 3)
    patches = squares.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3 * side**2)
    return np.pad(patches, ((0, bucket * merge**2 - len(patches)), (0, 0)))

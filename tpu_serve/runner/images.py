"""The vision encoder's side of images: the model's image settings, and the program that runs the vision tower.

The program is separate from the step. One compiled size serves every image up to that many tokens, in any shape.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int32, UInt8
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field

from tpu_serve.backends.backend import Backend
from tpu_serve.checkpoint.files.folder import Folder
from tpu_serve.config import EngineConfig
from tpu_serve.errors import CheckpointError, ConfigError
from tpu_serve.layers.vision import VisionTower
from tpu_serve.models.family import Family
from tpu_serve.models.qwen3_vl_moe import Qwen3VlMoe, VisionConfig
from tpu_serve.sharding.mesh import sharded, trace_on_mesh
from tpu_serve.validation import Count, Positive, Real, reported_as

MIN_BUCKET = 64
DUMMY_PROCESSOR = {"min_pixels": 2**16, "max_pixels": 2**24, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}

Pixels = UInt8[np.ndarray, "height width 3"]


def _pixels(name: str, edge: str) -> Any:
    return Field(validation_alias=AliasChoices(name, AliasPath("size", edge), AliasPath("size", name)))


class _Processor(BaseModel):
    """The fields of preprocessor_config.json."""

    model_config = ConfigDict(frozen=True)

    min_pixels: Count = _pixels("min_pixels", "shortest_edge")
    max_pixels: Count = _pixels("max_pixels", "longest_edge")
    image_mean: Annotated[tuple[Real, ...], Field(min_length=3, max_length=3)]
    image_std: Annotated[tuple[Positive, ...], Field(min_length=3, max_length=3)]
    rescale_factor: Positive = 1 / 255
    resample: Literal[3] = 3  # bicubic
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True


@dataclass(frozen=True)
class ImageConfig:
    vision: VisionConfig
    processor: _Processor
    image_token: int
    video_token: int

    @property
    def token_side(self) -> int:
        """The side, in pixels, of the square that becomes one token."""
        return self.vision.patch_size * self.vision.spatial_merge_size

    @property
    def levels(self) -> int:
        """The number of embeddings that the tower makes for each token; see `ImageEmbeddings`."""
        return 1 + len(self.vision.deepstack_visual_indexes)

    def buckets(self, max_model_len: int) -> tuple[int, ...]:
        """Returns the token counts that images are padded to, one program each. Padding costs little time."""
        most = min(self.processor.max_pixels // self.token_side**2, max_model_len)
        sizes = [MIN_BUCKET * 4**i for i in range(12)]
        return (*(size for size in sizes if size < most), -(-most // MIN_BUCKET) * MIN_BUCKET)

    def cut_patches(self, pixels: Pixels, bucket: int) -> tuple[UInt8[np.ndarray, "_ _"], Int32[np.ndarray, " 2"]]:
        """Returns the encoder's inputs: the patches, padded to the bucket, and how many there are down and across."""
        side, merge = self.vision.patch_size, self.vision.spatial_merge_size
        squares = pixels.reshape(len(pixels) // self.token_side, merge, side, -1, merge, side, 3)
        patches = squares.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3 * side**2)
        grid = np.array(pixels.shape[:2], np.int32) // side
        return np.pad(patches, ((0, bucket * merge**2 - len(patches)), (0, 0))), grid

    def encoder_inputs(self, mesh: Mesh, bucket: int) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        """Returns the results of `cut_patches` as abstract arrays."""
        shape = (bucket * self.vision.spatial_merge_size**2, 3 * self.vision.patch_size**2)
        return sharded(mesh, shape, jnp.uint8), sharded(mesh, [2], jnp.int32)

    def compile_encoder(
        self, tower: VisionTower | None, mesh: Mesh, backend: Backend, dtype: str, bucket: int
    ) -> jax.stages.Compiled:
        processor = self.processor
        mean, deviation = (np.array(x, np.float32)[:, None] for x in (processor.image_mean, processor.image_std))

        def encode(
            tower: VisionTower, patches: UInt8[Array, "patches values"], grid: Int32[Array, " 2"]
        ) -> Float[Array, "levels tokens hidden"]:
            pixels = (patches.reshape(len(patches), 3, -1) * processor.rescale_factor - mean) / deviation
            return tower(pixels.astype(dtype), grid, backend)

        return trace_on_mesh(mesh, encode, (tower, *self.encoder_inputs(mesh, bucket))).lower().compile()

    def encoder_scratch_bytes(self, bucket: int, devices: int, dtype: str) -> int:
        """Returns an upper estimate of the encoder's temporaries: copies of the patches, hidden units and output."""
        vision = self.vision
        per_patch = 10 * vision.hidden_size + 2 * (vision.intermediate_size + 3 * vision.hidden_size) // devices
        per_token = vision.spatial_merge_size**2 * per_patch + 2 * self.levels * vision.out_hidden_size
        return bucket * per_token * jnp.dtype(dtype).itemsize


def read_image_config(folder: Folder, family: Family, config: EngineConfig) -> ImageConfig | None:
    """Returns None for a text-only model, and for one without a processor config, since that cannot be guessed."""
    if not isinstance(family, Qwen3VlMoe):
        return None
    stored = folder.read_json("processor_config.json", required=False).get("image_processor")
    if not isinstance(stored, dict):
        stored = folder.read_json("preprocessor_config.json", required=False)
    if not stored:
        if config.load_format != "dummy":
            return None
        stored = DUMMY_PROCESSOR
    with reported_as(CheckpointError, "preprocessor_config.json"):
        processor = _Processor.model_validate({name: value for name, value in stored.items() if value is not None})
    processor = processor.model_copy(update={str(name): area for name, area in config.mm_processor_kwargs.items()})
    images = ImageConfig(family.vision_config, processor, family.image_token_id, family.video_token_id)
    if processor.max_pixels < images.token_side**2:
        raise ConfigError(f"max_pixels is {processor.max_pixels}, but one token is {images.token_side**2} pixels")
    return images

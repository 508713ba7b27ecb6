"""What a model takes as an image: how large it may be, and how its pixels are scaled."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field

from tpu_serve.checkpoint.files.folder import Folder
from tpu_serve.config import EngineConfig
from tpu_serve.errors import CheckpointError, ConfigError
from tpu_serve.models.family import Family
from tpu_serve.models.qwen3_vl_moe import Qwen3VlMoe, Vision
from tpu_serve.validation import Count, Positive, Real, reported_as

SMALLEST_BUCKET = 64
QWEN3_VL = {"min_pixels": 2**16, "max_pixels": 2**24, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def _pixels(name: str, edge: str) -> Any:
    return Field(validation_alias=AliasChoices(name, AliasPath("size", edge), AliasPath("size", name)))


class _Processor(BaseModel):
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
    vision: Vision
    processor: _Processor
    image_token: int
    video_token: int

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.vision.patch_size * self.vision.spatial_merge_size

    @property
    def levels(self) -> int:
        return 1 + len(self.vision.deepstack_visual_indexes)

    def buckets(self, max_model_len: int) -> tuple[int, ...]:
        """The numbers of tokens that an image is padded to, a program each. Padding costs memory, but little time."""
        most = min(self.processor.max_pixels // self.token_side**2, max_model_len)
        sizes = [SMALLEST_BUCKET * 4**i for i in range(12)]
        return (*(size for size in sizes if size < most), -(-most // SMALLEST_BUCKET) * SMALLEST_BUCKET)


def read_image_config(folder: Folder, family: Family, config: EngineConfig) -> ImageConfig | None:
    """None for a model that reads only text. Without the processor's settings, images could only be guessed at."""
    if not isinstance(family, Qwen3VlMoe):
        return None
    stored = folder.read_json("processor_config.json", required=False).get("image_processor")
    if not isinstance(stored, dict):
        stored = folder.read_json("preprocessor_config.json", required=False)
    if not stored:
        if config.load_format != "dummy":
            return None
        stored = QWEN3_VL
    with reported_as(CheckpointError, "preprocessor_config.json"):
        processor = _Processor.model_validate({name: value for name, value in stored.items() if value is not None})
    processor = processor.model_copy(update={str(name): area for name, area in config.mm_processor_kwargs.items()})
    image_config = ImageConfig(family.vision_config, processor, family.image_token_id, family.video_token_id)
    if processor.max_pixels < image_config.token_side**2:
        raise ConfigError(f"max_pixels is {processor.max_pixels}, but one token is {image_config.token_side**2} pixels")
    return image_config

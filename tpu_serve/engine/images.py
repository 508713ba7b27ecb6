"""A prompt's images: the tokens that each one takes, and their positions."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int32, UInt8

from tpu_serve.config import EngineConfig
from tpu_serve.engine.image_files import open_image, scaled_pixels
from tpu_serve.engine.messages import images_of
from tpu_serve.errors import RequestError

if TYPE_CHECKING:
    from tpu_serve.runner.imaging import Imaging

MOST_ELONGATED = 200
TEXT_ONLY = (
    "this model reads only text, but the prompt has an image; "
    "images need a vision model that has its preprocessor_config.json"
)


@dataclass(eq=False)
class PromptImage:
    span: range  # of its tokens in the prompt
    columns: int  # of tokens
    pixels: UInt8[np.ndarray, "height width 3"]
    features: Float[np.ndarray, "levels tokens hidden"] | None = None  # while its tokens are being computed

    @property
    def digest(self) -> bytes:
        content = hashlib.sha256(repr((self.span, self.pixels.shape)).encode())
        content.update(self.pixels.data)
        return content.digest()


class ImageReader:
    def __init__(self, imaging: "Imaging | None", config: EngineConfig, max_model_len: int) -> None:
        self._imaging, self._hosts, self._max_model_len = imaging, config.allowed_media_domains, max_model_len
        self._most = config.limit_mm_per_prompt.get("image", 64)

    def data_of(self, messages: Any) -> dict[str, Any]:
        """A conversation's `multi_modal_data`. It comes first, since a text model's template would choke on images."""
        images = images_of(messages) if isinstance(messages, Sequence) else []
        if images and not self._imaging:
            raise RequestError(TEXT_ONLY)
        return {"image": images} if images else {}

    def expand(self, tokens: list[int], data: Any) -> tuple[list[int], list[PromptImage]]:
        """Repeats each image's one placeholder as often as the image has tokens."""
        sources, imaging = _sources(data), self._imaging
        if not imaging:
            if sources:
                raise RequestError(TEXT_ONLY)
            return tokens, []
        if imaging.video_token in tokens:
            raise RequestError("video is not supported, but the prompt has its placeholder")
        places = [index for index, token in enumerate(tokens) if token == imaging.image_token]
        if len(places) != len(sources):
            raise RequestError(f"the prompt has {len(places)} image placeholder(s), but {len(sources)} image(s)")
        if len(sources) > self._most:
            raise RequestError(f"the prompt has {len(sources)} images, but limit_mm_per_prompt allows {self._most}")

        opened = [open_image(source, self._hosts) for source in sources]
        length = len(tokens) + sum(math.prod(_grid(image.height, image.width, imaging)) - 1 for image in opened)
        if opened and length >= self._max_model_len:
            raise RequestError(
                f"the prompt is too long: with its images it has {length} tokens, but max_model_len is "
                f"{self._max_model_len}; send smaller images, or lower max_pixels in mm_processor_kwargs"
            )
        expanded, images, done = list[int](), [], 0
        for place in places:
            pixels = scaled_pixels(opened.pop(0), partial(_size, imaging))  # only one is ever held at its full size
            rows, columns = (length // imaging.token_side for length in pixels.shape[:2])
            expanded += tokens[done:place]
            span, done = range(len(expanded), len(expanded) + rows * columns), place + 1
            images.append(PromptImage(span, columns, pixels))
            expanded += [imaging.image_token] * len(span)
        return expanded + tokens[done:], images


def position_shifts(images: list[PromptImage], length: int) -> Int32[np.ndarray, "length+1 3"]:
    """How far each token's time, row and column lie from its index. The last entry serves all that is generated.

    An image's tokens share a time, and spread over its rows and columns. Text goes on after the larger of the two.
    """
    shifts = np.zeros((length + 1, 3), np.int32)
    for image in images:
        index = np.arange(len(image.span))
        places = np.stack([0 * index, *np.divmod(index, image.columns)], axis=1)
        shifts[image.span.start : image.span.stop] += places - index[:, None]
        shifts[image.span.stop :] += places.max() + 1 - len(index)
    return shifts


def _sources(data: Any) -> list[Any]:
    if not isinstance(data, Mapping | None):
        raise RequestError("multi_modal_data must be a dict such as {'image': image}")
    if other := (data or {}).keys() - {"image"}:
        raise RequestError(f"{min(map(str, other))} is not supported; multi_modal_data takes only 'image'")
    images = (data or {}).get("image", [])
    return list(images) if isinstance(images, list | tuple) else [images]


def _size(imaging: "Imaging", height: int, width: int) -> tuple[int, int]:
    rows, columns = _grid(height, width, imaging)
    return rows * imaging.token_side, columns * imaging.token_side


def _grid(height: int, width: int, imaging: "Imaging") -> tuple[int, int]:
    """The nearest whole tokens, scaled into the processor's range of areas, as the model was trained."""
    side, most = imaging.token_side, imaging.processor.max_pixels
    fewest = min(imaging.processor.min_pixels, most)
    if max(height, width) > MOST_ELONGATED * min(height, width):
        raise RequestError(f"an image of {width} x {height} is over {MOST_ELONGATED} times as long as it is wide")
    rows, columns = round(height / side), round(width / side)
    if rows * columns * side**2 < fewest:
        growth = math.sqrt(fewest / (height * width))
        rows, columns = (math.ceil(length * growth / side) for length in (height, width))
    if rows * columns * side**2 > most:
        excess = math.sqrt(height * width / most)
        rows, columns = (max(math.floor(length / excess / side), 1) for length in (height, width))
    return min(rows, most // side**2), min(columns, most // side**2)  # a thin image may still be too long

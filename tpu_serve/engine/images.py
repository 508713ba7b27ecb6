"""Turns a prompt's images into pixels, placeholder tokens and positions.

`ImageReader.expand` drives the steps, and the functions below it follow in the order in which an image meets them:

1. `open_image` fetches the file and reads only its header.
2. `_token_grid` computes how many tokens the image takes, so that a prompt that is too long is refused undecoded.
3. `_resized_pixels` decodes the image, turns it upright and resizes it to that grid.
4. `position_shifts` gives the tokens their M-RoPE positions.
"""

import base64
import binascii
import hashlib
import http.client
import io
import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import numpy as np
from jaxtyping import Float, Int32, UInt8
from PIL import ExifTags, Image, UnidentifiedImageError

from tpu_serve.config import EngineConfig
from tpu_serve.engine.text.messages import images_of
from tpu_serve.errors import RequestError

if TYPE_CHECKING:
    from tpu_serve.runner.images import ImageConfig

FORMATS = ("PNG", "JPEG", "WEBP")
MAX_PIXELS = 2**26
MAX_ASPECT_RATIO = 200
MAX_FETCH_BYTES, FETCH_SECONDS = 2**25, 10  # limits on fetching one image by URL
# The `Image.Transpose` that makes an image upright, for each EXIF orientation that needs one.
EXIF_TRANSPOSES = dict(
    enumerate(
        ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"], 2
    )
)
TEXT_ONLY = (
    "this model reads only text, but the prompt has an image; "
    "images need a vision model that has its preprocessor_config.json"
)

# Decoding an image above this size takes hundreds of MB, which the allocator then keeps for the decoding thread.
# So all large images are decoded on one thread.
LARGE_PIXELS = 2**24
_large_image_thread = ThreadPoolExecutor(1, "large-image")


@dataclass(eq=False)
class PromptImage:
    """One image of a prompt, resized and ready for the vision encoder."""

    span: range  # the indices of the image's tokens in the prompt
    columns: int  # the width of the image, in tokens
    pixels: UInt8[np.ndarray, "height width 3"]
    # The vision encoder's output. It is kept only while the image's tokens are being prefilled.
    embeddings: Float[np.ndarray, "levels tokens hidden"] | None = None

    @property
    def digest(self) -> bytes:
        """A hash of the pixels and their place in the prompt, which is the image's key in the prefix cache."""
        content = hashlib.sha256(repr((self.span, self.pixels.shape)).encode())
        content.update(self.pixels.data)
        return content.digest()


class ImageReader:
    """Validates and decodes the images of prompts. `image_config` is None for a model that reads only text."""

    def __init__(self, image_config: "ImageConfig | None", config: EngineConfig, max_model_len: int) -> None:
        self._image_config, self._max_model_len = image_config, max_model_len
        self._allowed_hosts = config.allowed_media_domains
        self._max_images = config.limit_mm_per_prompt.get("image", 64)

    def multi_modal_data(self, messages: Any) -> dict[str, Any]:
        """Returns the images of a conversation as `multi_modal_data`.

        Call it before rendering the conversation: it refuses images for a text-only model, whose chat template would
        otherwise fail on them with an unclear error.
        """
        images = images_of(messages) if isinstance(messages, Sequence) else []
        if images and not self._image_config:
            raise RequestError(TEXT_ONLY)
        return {"image": images} if images else {}

    def expand(self, tokens: list[int], data: Any) -> tuple[list[int], list[PromptImage]]:
        """Returns the prompt with each placeholder repeated once per token of its image, and the decoded images."""
        sources, image_config = _image_sources(data), self._image_config
        if not image_config:
            if sources:
                raise RequestError(TEXT_ONLY)
            return tokens, []
        if image_config.video_token in tokens:
            raise RequestError("video is not supported, but the prompt has its placeholder")
        placeholders = [index for index, token in enumerate(tokens) if token == image_config.image_token]
        if len(placeholders) != len(sources):
            raise RequestError(f"the prompt has {len(placeholders)} image placeholder(s), but {len(sources)} image(s)")
        if len(sources) > self._max_images:
            raise RequestError(
                f"the prompt has {len(sources)} images, but limit_mm_per_prompt allows {self._max_images}"
            )

        opened = [open_image(source, self._allowed_hosts) for source in sources]
        grids = [_token_grid(image.height, image.width, image_config) for image in opened]
        length = len(tokens) + sum(rows * columns - 1 for rows, columns in grids)
        if opened and length >= self._max_model_len:
            raise RequestError(
                f"the prompt is too long: with its images it has {length} tokens, but max_model_len is "
                f"{self._max_model_len}; send smaller images, or lower max_pixels in mm_processor_kwargs"
            )
        expanded, images, copied = list[int](), [], 0
        for placeholder in placeholders:
            # Popping the image frees it after resizing, so that only one is ever in memory at its full size.
            pixels = _resized_pixels(opened.pop(0), image_config)
            rows, columns = (size // image_config.token_side for size in pixels.shape[:2])
            expanded += tokens[copied:placeholder]
            span, copied = range(len(expanded), len(expanded) + rows * columns), placeholder + 1
            images.append(PromptImage(span, columns, pixels))
            expanded += [image_config.image_token] * len(span)
        return expanded + tokens[copied:], images


def _image_sources(data: Any) -> list[Any]:
    """Validates `multi_modal_data`, and returns its images as a list."""
    if not isinstance(data, Mapping | None):
        raise RequestError("multi_modal_data must be a dict such as {'image': image}")
    if other := (data or {}).keys() - {"image"}:
        raise RequestError(f"{min(map(str, other))} is not supported; multi_modal_data takes only 'image'")
    images = (data or {}).get("image", [])
    return list(images) if isinstance(images, list | tuple) else [images]


def open_image(source: Any, allowed_hosts: Collection[str]) -> Image.Image:
    """Opens a PIL image, a file's bytes or a URL, and checks its size. Only the image's header is decoded."""
    if isinstance(source, str):
        source = _read_url(source, allowed_hosts)
    if isinstance(source, bytes):
        with _decoding_errors():
            source = Image.open(io.BytesIO(source), formats=FORMATS)
    if not isinstance(source, Image.Image):
        raise RequestError(f"an image must be a PIL image, a file's bytes or a URL, not a {type(source).__name__}")
    if not 0 < source.width * source.height <= MAX_PIXELS:
        raise RequestError(
            f"an image of {source.width} x {source.height} is empty, or over the limit of {MAX_PIXELS} pixels"
        )
    return source


def _read_url(url: str, allowed_hosts: Collection[str]) -> bytes:
    """Returns the bytes of a data URL, or fetches those of an HTTP URL."""
    if url[:5].lower() != "data:":
        return _fetch(url, allowed_hosts)
    media_type, _, content = url[5:].partition(",")
    if media_type.lower().startswith("video/"):
        raise RequestError("video is not supported; send its frames as images")
    if not media_type.lower().endswith(";base64"):
        raise RequestError("an image's data URL must be in base64")
    try:
        return base64.b64decode("".join(content.split()) + "==", validate=False)
    except (binascii.Error, ValueError) as error:
        raise RequestError(f"an image's data URL is not valid base64: {error}") from None


def _fetch(url: str, allowed_hosts: Collection[str]) -> bytes:
    """Downloads an image from one of the allowed hosts.

    It connects to exactly the host name that was checked, and follows no redirect, since that could lead anywhere.
    """
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or (parts.hostname or "") not in map(str.lower, allowed_hosts):
            raise RequestError("an image's URL must be a data URL, or name a host in allowed_media_domains")
        connection_type = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        deadline, content = time.monotonic() + FETCH_SECONDS, bytearray()
        with closing(
            connection_type(parts.hostname or "", parts.port or connection_type.default_port, timeout=FETCH_SECONDS)
        ) as connection:
            connection.request(
                "GET", f"{parts.path or '/'}{parts.query and '?'}{parts.query}", headers={"user-agent": "tpu-serve"}
            )
            response = connection.getresponse()
            if response.status != 200:
                raise RequestError(f"an image's URL answered {response.status}; redirects are not followed")
            while chunk := response.read1(2**16):
                content += chunk
                if len(content) > MAX_FETCH_BYTES or time.monotonic() > deadline:
                    raise RequestError(
                        f"an image's URL gave over {MAX_FETCH_BYTES} bytes, or took over {FETCH_SECONDS} s"
                    )
        return bytes(content)
    except RequestError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise RequestError(f"an image's URL cannot be fetched: {error}") from None


@contextmanager
def _decoding_errors() -> Iterator[None]:
    """Turns whatever Pillow raises for a bad file into a `RequestError`."""
    try:
        yield
    except UnidentifiedImageError:
        raise RequestError(f"an image is damaged, or none of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise RequestError(f"an image is over the limit of {MAX_PIXELS} pixels") from None
    except Exception as error:  # noqa: BLE001  (Pillow's decoders raise many types for a damaged file)
        raise RequestError(f"an image is damaged: {error}") from None


def _token_grid(height: int, width: int, image_config: "ImageConfig") -> tuple[int, int]:
    """Returns the rows and columns of tokens that an image of this size takes.

    As in the model's training, the size is rounded to whole tokens and scaled into the processor's range of areas.
    """
    side, max_pixels = image_config.token_side, image_config.processor.max_pixels
    min_pixels = min(image_config.processor.min_pixels, max_pixels)
    if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
        raise RequestError(f"an image of {width} x {height} is over {MAX_ASPECT_RATIO} times as long as it is wide")
    rows, columns = round(height / side), round(width / side)
    if rows * columns * side**2 < min_pixels:
        growth = math.sqrt(min_pixels / (height * width))
        rows, columns = (math.ceil(length * growth / side) for length in (height, width))
    if rows * columns * side**2 > max_pixels:
        excess = math.sqrt(height * width / max_pixels)
        rows, columns = (max(math.floor(length / excess / side), 1) for length in (height, width))
    # A very thin image can still exceed the area, because its short side cannot shrink below one token.
    return min(rows, max_pixels // side**2), min(columns, max_pixels // side**2)


def _resized_pixels(image: Image.Image, image_config: "ImageConfig") -> UInt8[np.ndarray, "height width 3"]:
    """Decodes an image, turns it upright and resizes it to its grid of tokens."""

    def decode() -> UInt8[np.ndarray, "height width 3"]:
        upright, side = upright_rgb(image), image_config.token_side
        rows, columns = _token_grid(upright.height, upright.width, image_config)
        return np.asarray(upright.resize((columns * side, rows * side), Image.Resampling.BICUBIC))

    return _large_image_thread.submit(decode).result() if image.width * image.height > LARGE_PIXELS else decode()


def upright_rgb(image: Image.Image) -> Image.Image:
    """Returns the image as a viewer shows it: oriented as its EXIF data says, and white where it is transparent."""
    with _decoding_errors():
        # ImageOps.exif_transpose is avoided because it also rewrites the EXIF data, and fails on any malformed tag.
        if (transpose := EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
            image = image.transpose(Image.Transpose[transpose])
        if image.mode.startswith("I;16"):  # `convert` would clip 16-bit values instead of scaling them
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = image if image.mode in ("RGBA", "LA") else image.convert("RGBA")
            on_white = Image.new("RGB", image.size, "white")
            on_white.paste(image, mask=image)  # in place, since a copy of the largest image takes 256 MiB
            return on_white
        image.load()
        return image if image.mode == "RGB" else image.convert("RGB")


def position_shifts(images: list[PromptImage], length: int) -> Int32[np.ndarray, "length+1 3"]:
    """Returns the offset from each token's index to its M-RoPE position (time, row, column).

    An image's tokens share one time, and spread over its rows and columns. The text after an image continues from the
    larger of the two. The last entry applies to all generated tokens.
    """
    shifts = np.zeros((length + 1, 3), np.int32)
    for image in images:
        index = np.arange(len(image.span))
        positions = np.stack([0 * index, *np.divmod(index, image.columns)], axis=1)
        shifts[image.span.start : image.span.stop] += positions - index[:, None]
        shifts[image.span.stop :] += positions.max() + 1 - len(index)
    return shifts

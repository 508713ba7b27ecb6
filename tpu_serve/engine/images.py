"""A prompt's images: the tokens that each one takes, and their positions."""

import base64
import binascii
import hashlib
import http.client
import io
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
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
    def __init__(self, image_config: "ImageConfig | None", config: EngineConfig, max_model_len: int) -> None:
        self._image_config, self._hosts, self._max_model_len = image_config, config.allowed_media_domains, max_model_len
        self._most = config.limit_mm_per_prompt.get("image", 64)

    def data_of(self, messages: Any) -> dict[str, Any]:
        """A conversation's `multi_modal_data`. It comes first, since a text model's template would choke on images."""
        images = images_of(messages) if isinstance(messages, Sequence) else []
        if images and not self._image_config:
            raise RequestError(TEXT_ONLY)
        return {"image": images} if images else {}

    def expand(self, tokens: list[int], data: Any) -> tuple[list[int], list[PromptImage]]:
        """Repeats each image's one placeholder as often as the image has tokens."""
        sources, image_config = _sources(data), self._image_config
        if not image_config:
            if sources:
                raise RequestError(TEXT_ONLY)
            return tokens, []
        if image_config.video_token in tokens:
            raise RequestError("video is not supported, but the prompt has its placeholder")
        places = [index for index, token in enumerate(tokens) if token == image_config.image_token]
        if len(places) != len(sources):
            raise RequestError(f"the prompt has {len(places)} image placeholder(s), but {len(sources)} image(s)")
        if len(sources) > self._most:
            raise RequestError(f"the prompt has {len(sources)} images, but limit_mm_per_prompt allows {self._most}")

        opened = [open_image(source, self._hosts) for source in sources]
        length = len(tokens) + sum(math.prod(_grid(image.height, image.width, image_config)) - 1 for image in opened)
        if opened and length >= self._max_model_len:
            raise RequestError(
                f"the prompt is too long: with its images it has {length} tokens, but max_model_len is "
                f"{self._max_model_len}; send smaller images, or lower max_pixels in mm_processor_kwargs"
            )
        expanded, images, done = list[int](), [], 0
        for place in places:
            pixels = scaled_pixels(
                opened.pop(0), partial(_size, image_config)
            )  # only one is ever held at its full size
            rows, columns = (length // image_config.token_side for length in pixels.shape[:2])
            expanded += tokens[done:place]
            span, done = range(len(expanded), len(expanded) + rows * columns), place + 1
            images.append(PromptImage(span, columns, pixels))
            expanded += [image_config.image_token] * len(span)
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


def _size(image_config: "ImageConfig", height: int, width: int) -> tuple[int, int]:
    rows, columns = _grid(height, width, image_config)
    return rows * image_config.token_side, columns * image_config.token_side


def _grid(height: int, width: int, image_config: "ImageConfig") -> tuple[int, int]:
    """The nearest whole tokens, scaled into the processor's range of areas, as the model was trained."""
    side, most = image_config.token_side, image_config.processor.max_pixels
    fewest = min(image_config.processor.min_pixels, most)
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


FORMATS = ("PNG", "JPEG", "WEBP")
MOST_PIXELS = 2**26
MOST_BYTES, FETCH_SECONDS = 2**25, 10  # of an image behind a URL
# A larger image takes hundreds of MB, which the allocator keeps for its thread. So one thread decodes them all.
LARGE_PIXELS = 2**24
_large_images = ThreadPoolExecutor(1, "large-image")
TURNS = dict(
    enumerate(
        ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"], 2
    )
)


def open_image(source: Any, allowed_hosts: Collection[str]) -> Image.Image:
    """From a PIL image, a file's bytes, or a URL. Only the header is read."""
    if isinstance(source, str):
        source = _read_url(source, allowed_hosts)
    if isinstance(source, bytes):
        with _decoding():
            source = Image.open(io.BytesIO(source), formats=FORMATS)
    if not isinstance(source, Image.Image):
        raise RequestError(f"an image must be a PIL image, a file's bytes or a URL, not a {type(source).__name__}")
    if not 0 < source.width * source.height <= MOST_PIXELS:
        raise RequestError(
            f"an image of {source.width} x {source.height} is empty, or over the limit of {MOST_PIXELS} pixels"
        )
    return source


def upright_rgb(image: Image.Image) -> Image.Image:
    """As a viewer shows it: turned as its EXIF says, and on white where it is transparent."""
    with _decoding():
        # ImageOps.exif_transpose would also rewrite the EXIF, and fail on any odd tag in it.
        if (turn := TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
            image = image.transpose(Image.Transpose[turn])
        if image.mode.startswith("I;16"):  # converting would clip it, not scale it
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = image if image.mode in ("RGBA", "LA") else image.convert("RGBA")
            on_white = Image.new("RGB", image.size, "white")
            on_white.paste(image, mask=image)  # in place, since a copy of the largest image takes 256 MiB
            return on_white
        image.load()
        return image if image.mode == "RGB" else image.convert("RGB")


def scaled_pixels(
    image: Image.Image, size_for: Callable[[int, int], tuple[int, int]]
) -> UInt8[np.ndarray, "height width 3"]:
    """Decodes an image. `size_for` takes its upright height and width, and returns those to scale it to."""

    def decode() -> UInt8[np.ndarray, "height width 3"]:
        upright = upright_rgb(image)
        height, width = size_for(upright.height, upright.width)
        return np.asarray(upright.resize((width, height), Image.Resampling.BICUBIC))

    return _large_images.submit(decode).result() if image.width * image.height > LARGE_PIXELS else decode()


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise RequestError(f"an image is damaged, or none of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise RequestError(f"an image is over the limit of {MOST_PIXELS} pixels") from None
    except Exception as error:  # noqa: BLE001  (Pillow's decoders raise many types for a damaged file)
        raise RequestError(f"an image is damaged: {error}") from None


def _read_url(url: str, allowed_hosts: Collection[str]) -> bytes:
    if url[:5].lower() != "data:":
        return _fetch(url, allowed_hosts)
    kind, _, content = url[5:].partition(",")
    if kind.lower().startswith("video/"):
        raise RequestError("video is not supported; send its frames as images")
    if not kind.lower().endswith(";base64"):
        raise RequestError("an image's data URL must be in base64")
    try:
        return base64.b64decode("".join(content.split()) + "==", validate=False)
    except (binascii.Error, ValueError) as error:
        raise RequestError(f"an image's data URL is not valid base64: {error}") from None


def _fetch(url: str, allowed_hosts: Collection[str]) -> bytes:
    """It connects to the very host that was checked, and follows no redirect, which could lead anywhere."""
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or (parts.hostname or "") not in map(str.lower, allowed_hosts):
            raise RequestError("an image's URL must be a data URL, or name a host in allowed_media_domains")
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        deadline, content = time.monotonic() + FETCH_SECONDS, bytearray()
        with closing(kind(parts.hostname or "", parts.port or kind.default_port, timeout=FETCH_SECONDS)) as connection:
            connection.request(
                "GET", f"{parts.path or '/'}{parts.query and '?'}{parts.query}", headers={"user-agent": "tpu-serve"}
            )
            response = connection.getresponse()
            if response.status != 200:
                raise RequestError(f"an image's URL answered {response.status}; redirects are not followed")
            while chunk := response.read1(2**16):
                content += chunk
                if len(content) > MOST_BYTES or time.monotonic() > deadline:
                    raise RequestError(f"an image's URL gave over {MOST_BYTES} bytes, or took over {FETCH_SECONDS} s")
        return bytes(content)
    except RequestError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise RequestError(f"an image's URL cannot be fetched: {error}") from None

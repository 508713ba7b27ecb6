"""Images as users send them, made into plain RGB pixels. An image's size is checked before it is decoded."""

import base64
import binascii
import http.client
import io
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from jaxtyping import UInt8
from PIL import ExifTags, Image, UnidentifiedImageError

from tpu_serve.errors import RequestError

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

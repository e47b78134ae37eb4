"""Measures and decodes image files, and makes the one PNG that both the engine and the trainer read."""

import contextlib
import hashlib
import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from rollout_service.errors import describe
from rollout_service.images.pixels import upright_rgb
from rollout_service.images.vision import BadImage, Size, Vision

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 2**26  # 256 MiB once it is decoded
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow reads others by running further programs
_KEY_BYTES = 16


@dataclass(frozen=True, kw_only=True, eq=False)
class PreparedImage:
    """An image as a PNG that is upright, in RGB and at the model's size, so that all readers see the same pixels."""

    key: bytes
    png: bytes = field(repr=False)
    tokens: int


def key_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:_KEY_BYTES]


def tokens_of(file: bytes | Path, vision: Vision, max_pixels: int | None) -> int:
    """Returns an image's number of tokens, from its header alone. An EXIF rotation would not change the number."""
    with opened(file) as image:
        return vision.tokens(vision.size_to_send(image.size, max_pixels))


def media_type_of(content: bytes) -> str:
    with opened(content) as image:
        return "image/jpeg" if image.format == "MPO" else f"image/{image.format}".lower()


def prepare(content: bytes, vision: Vision, max_pixels: int | None) -> PreparedImage:
    """Converts an image file to the PNG that the model is shown. It decodes every pixel, so call it in a thread."""
    with opened(content) as original:
        image = upright_rgb(original)
        size = vision.size_to_send(image.size, max_pixels)
        png = as_png(scaled(image, size))
    return PreparedImage(key=key_of(png), png=png, tokens=vision.tokens(size))


@contextlib.contextmanager
def opened(file: bytes | Path) -> Iterator["Image"]:
    """Opens an image with Pillow, and turns any error in the block into `BadImage`."""
    import PIL.Image

    too_large = f"it is too large: an image may have at most {MAX_PIXELS:,} pixels"
    try:
        with PIL.Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise BadImage(too_large)
            if getattr(image, "is_animated", False) and image.format != "MPO":  # a camera's JPEG, with its previews
                raise BadImage(
                    "it has several frames or pages, and the model would see only one. Give each as an image"
                )
            yield image
    except BadImage:
        raise
    except PIL.Image.DecompressionBombError:
        raise BadImage(too_large) from None
    except PIL.UnidentifiedImageError:
        raise BadImage("it is not a PNG, JPEG, WebP, GIF, BMP or TIFF image") from None
    except Exception as error:  # each decoder has errors of its own
        raise BadImage(f"it cannot be decoded ({describe(error)})") from None


def scaled(image: "Image", size: Size) -> "Image":
    import PIL.Image

    return image.resize(size, PIL.Image.Resampling.BICUBIC)


def as_png(image: "Image") -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)  # the default takes several times as long, to save a tenth
    return file.getvalue()

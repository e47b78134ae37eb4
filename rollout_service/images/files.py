"""Decodes image files of any mode and depth, and makes the one PNG that both the engine and the trainer read."""

import contextlib
import hashlib
import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rollout_service.errors import describe
from rollout_service.images.vision import BadImage, Vision

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 2**26  # 256 MiB once it is decoded
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow reads others by running further programs
_KEY_BYTES = 16
_FAINT = 15  # of 255 levels: less contrast than this shows nothing. 12 bits in a 16-bit file have just this much
_MARGIN = 32  # levels that set an outlier apart from the rest of the picture
_PHOTOMETRIC_TAG = 262  # of a TIFF. 0 says that the lowest value is white
_SAMPLE_FORMAT_TAG = 339  # of a TIFF. 1 says that its integers have no sign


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
        png = as_png(image.resize(size))  # bicubic, as the model's processor scales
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


def as_png(image: "Image") -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)  # the default takes several times as long, to save a tenth
    return file.getvalue()


def upright_rgb(image: "Image") -> "Image":
    """Returns the image as a viewer shows it, in 8-bit RGB, with the contrast of deeper pixels kept.

    Raises `BadImage`.
    """
    import PIL.ImageOps

    # Pillow keeps only the high byte of 16-bit colours, and forgets that once it has decoded them.
    had_deep_colours = any(";16" in str(tile[3]) for tile in getattr(image, "tile", ())) and image.format != "BMP"
    tags = dict(getattr(image, "tag_v2", {}))
    image = PIL.ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        image = _from_deep_grey(image, tags)
    elif had_deep_colours:
        image = _from_deep_colours(image)
    if image.has_transparency_data:
        image = _on_a_backdrop((image.convert("LA") if image.mode == "La" else image).convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()
    return image


def _from_deep_grey(image: "Image", tags: dict[int, Any]) -> "Image":
    """Converts 16-bit, 32-bit or float grey to 8 bits. Pillow's own conversion would leave it all white or black."""
    import PIL.Image

    values = np.asarray(image)
    if image.mode == "I" and tags and tags.get(_SAMPLE_FORMAT_TAG, (1,)) == (1,):
        values = values.view(np.uint32)
    if not np.isfinite(values).all():
        raise BadImage("some of its pixels are NaN or infinite")
    whites = {"F": (1, 255), "I": (255, 2**16 - 1)}.get(image.mode, (2**16 - 1,))
    levels = _levels_of(values, whites)
    grey = PIL.Image.fromarray(255 - levels if tags.get(_PHOTOMETRIC_TAG) == 0 else levels)
    if (transparent := image.info.get("transparency")) is not None:
        grey.putalpha(PIL.Image.fromarray(values != transparent))
    return grey


def _from_deep_colours(image: "Image") -> "Image":
    import PIL.Image

    if image.mode not in ("RGB", "RGBA"):
        return image
    values = np.array(image.convert("RGBA"))
    if values[..., :3].max() < _FAINT:
        raise BadImage("its 16-bit colours use too little of their range to be seen. Save it with 8 bits")
    values[..., :3] = _levels_of(values[..., :3], (255,))
    return PIL.Image.fromarray(values)


def _levels_of(values: NDArray[Any], whites: tuple[int, ...]) -> NDArray[np.uint8]:
    """Scales values to 8-bit levels, on a scale from 0 to the first of `whites` that holds them.

    If they fill under half of that scale, as 12 bits do in a 16-bit file, their own range is the scale.
    """
    low = float(values.min())
    high = float(values.max())
    white = next((each for each in whites if low >= 0 and high <= each), None)
    rest = values[(values > low) & (values < high)]
    span = float(rest.max()) - float(rest.min()) if rest.size else 0
    if 0 < span < (high - low) * _FAINT / 255 and len(np.unique(rest)) > _FAINT:
        # A hot pixel, or a value such as -9999 for "no data", would leave the picture itself one flat grey.
        margin = span * _MARGIN / (255 - 2 * _MARGIN)
        low = float(rest.min()) - margin
        high = float(rest.max()) + margin
    elif white and (low == high or high - low >= white / 2):
        low = 0
        high = white
    levels = values.astype(np.float64)
    levels -= low
    levels *= 255 / (high - low or 1)
    return levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8)


def _on_a_backdrop(image: "Image") -> "Image":
    """Puts a transparent image on white, or on black if the drawing is white itself and would vanish."""
    import PIL.Image

    on_white = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image)
    if np.asarray(on_white).min() < 255 - _FAINT or not image.getchannel("A").getbbox():
        return on_white
    return PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "black"), image)

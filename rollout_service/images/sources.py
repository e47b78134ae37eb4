"""Reads an image in any of the forms that data sets, APIs and users' code give: a path, bytes, base64 or pixels."""

import base64
import os
import re
import sys
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from rollout_service.errors import shorten
from rollout_service.images import files
from rollout_service.images.vision import BadImage

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_BYTES = 64 * 2**20
# The path is last, since `datasets` keeps a file's old name beside its bytes.
_KEYS = ("bytes", "image", "image_url", "source", "data", "url", "path")
# How PNG, JPEG, GIF, WebP, BMP and TIFF begin. A row's binary values are stored as base64.
_BASE64 = re.compile(r"(iVBORw|/9j/|R0lGOD|UklGR|Qk|SUkq|TU0A)[A-Za-z0-9+/]{40}")
# Formats that cannot be read count too, so that their rows are refused, and do not run as text.
_FILE_NAME = re.compile(
    r"\.(png|jpe?g|jfif|gif|webp|bmp|tiff?|avif|hei[cf]|jp2|jxl|p[bgp]m|svg|dcm|exr|np[yz])$", re.IGNORECASE
)
_URL = re.compile(r"[a-z][a-z0-9]*://")


def unwrapped(value: object) -> object:
    """Returns the value inside wrappers such as {"bytes": ..., "path": ...} or {"image_url": {"url": ...}}, or None."""
    while isinstance(value, Mapping):
        value = next((value[key] for key in _KEYS if _is_given(value.get(key))), None)
    return value


def is_embedded(value: object) -> bool:
    """Whether an unwrapped value is the image itself, and not where to find it."""
    if isinstance(value, str):
        return value.startswith("data:") or bool(_BASE64.match(value))
    return isinstance(value, bytes)


def looks_like_an_image(value: object) -> bool:
    """Whether a row's value seems to be a picture. A field called `image` may instead name a container image."""
    inner = unwrapped(value)
    if (isinstance(value, Mapping) and "bytes" in value) or is_list_of_pixels(inner):
        return True
    return is_embedded(inner) or (isinstance(inner, str) and bool(_FILE_NAME.search(inner.partition("?")[0])))


def is_pillow_image(value: object) -> "TypeGuard[Image]":
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def is_array(value: object) -> bool:
    """Whether a value is a NumPy array or a torch tensor."""
    return hasattr(value, "__array__") and hasattr(value, "tolist")


def is_array_of_pixels(value: Any) -> bool:
    """Whether an array is plainly a colour image: of uint8, with three or four channels last or first."""
    if not is_array(value) or len(value.shape) != 3 or not str(value.dtype).endswith("uint8"):
        return False
    first, middle, last = value.shape
    return middle > 4 and min(first, last) in (3, 4) and max(first, last) > 4


def is_list_of_pixels(value: object) -> bool:
    """Whether a value is an array as a row holds one: nested lists of numbers."""
    if not isinstance(value, list) or not value or not isinstance(value[0], list):  # a flat one may list ids
        return False
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, int | float)


def located(value: object, folder: Path) -> bytes | Path:
    """Returns an image's bytes or its file's path. A relative path is tried in `folder`, then the working directory."""
    value = unwrapped(value)
    if is_embedded(value):
        return embedded_bytes(value)
    if is_array_of_pixels(value):
        value = _image_of(value)
    if is_pillow_image(value):
        return files.as_png(files.upright_rgb(value))
    if is_array(value) or is_list_of_pixels(value):
        raise BadImage("it is an array of numbers, whose layout and range are not known. Give it as a PNG")
    if not isinstance(value, str | os.PathLike):
        raise BadImage(f"it is {shorten(repr(value), 40)}, where a path, bytes or a data URL is expected")
    name = os.fspath(value)
    if name.startswith("file://"):
        name = urllib.parse.unquote(name.removeprefix("file://"))
    if _URL.match(name):
        raise BadImage(f"{shorten(name, 80)} is a URL, and none is fetched. Give a path, bytes or a data URL")
    candidates = [folder / os.path.expanduser(name), Path(name)]
    path = next(filter(os.path.isfile, candidates), None)  # a pipe would never end
    if not path:
        raise BadImage(f"there is no file {shorten(str(candidates[0]), 200)}")
    _check_size(path.stat().st_size)
    return path


def read(value: object, folder: Path) -> bytes:
    """Returns an image's bytes, whether they are embedded in the value or in a file. Raises `BadImage`."""
    try:
        found = located(value, folder)
        return found.read_bytes() if isinstance(found, Path) else found
    except OSError as error:
        raise BadImage(f"it cannot be read ({error})") from None


def embedded_bytes(value: object) -> bytes:
    """Returns the bytes of an embedded image. It never opens a file or a URL, so it is safe on an agent's request."""
    if not is_embedded(value):
        raise BadImage(f"it is {shorten(repr(value), 60)}, where a data URL is expected. No URL or file is opened")
    if isinstance(value, str):
        try:
            value = base64.b64decode(value.partition(",")[2] if value.startswith("data:") else value)
        except ValueError:
            raise BadImage("it is not valid base64") from None
    assert isinstance(value, bytes)
    _check_size(len(value))
    return value


def data_url(content: bytes, media_type: str = "image/png") -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _is_given(value: object) -> bool:
    return bool(value) if isinstance(value, str | bytes) else value is not None


def _image_of(pixels: Any) -> "Image":
    import PIL.Image

    array = np.asarray(pixels.cpu() if hasattr(pixels, "cpu") else pixels)
    return PIL.Image.fromarray(array if array.shape[2] in (3, 4) else array.transpose(1, 2, 0))


def _check_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise BadImage(f"it is too large: {size >> 20} MiB, where the most is {MAX_IMAGE_BYTES >> 20}")

"""The ways in which data sets, APIs and users' code give an image."""

import base64
import os
import re
import sys
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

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
_FILE_NAME = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?)$", re.IGNORECASE)
_URL = re.compile(r"[a-z][a-z0-9]*://")


def unwrapped(value: object) -> object:
    """What is inside such objects as {"bytes": ..., "path": ...} and {"image_url": {"url": ...}}. None if nothing."""
    while isinstance(value, Mapping):
        value = next((value[key] for key in _KEYS if value.get(key) not in (None, "", b"")), None)
    return value


def is_embedded(value: object) -> bool:
    """Whether an unwrapped value is the image itself, and not where to find it."""
    if isinstance(value, str):
        return value.startswith("data:") or bool(_BASE64.match(value))
    return isinstance(value, bytes)


def looks_like_an_image(value: object) -> bool:
    """A field called `image` may as well name a container's."""
    inner = unwrapped(value)
    if isinstance(value, Mapping) and "bytes" in value:
        return True
    return is_embedded(inner) or (isinstance(inner, str) and bool(_FILE_NAME.search(inner.partition("?")[0])))


def is_pillow_image(value: object) -> "TypeGuard[Image]":
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def located(value: object, folder: Path) -> bytes | Path:
    """The image's content, or its file. A relative path is looked for in `folder`, then in the working directory."""
    value = unwrapped(value)
    if is_embedded(value):
        return embedded_bytes(value)
    if is_pillow_image(value):
        return files.as_png(files.upright_rgb(value))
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
    """The content, wherever it is."""
    try:
        found = located(value, folder)
        return found.read_bytes() if isinstance(found, Path) else found
    except OSError as error:
        raise BadImage(f"it cannot be read ({error})") from None


def embedded_bytes(value: object) -> bytes:
    """It opens no file, so an agent's request may be given to it."""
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


def _check_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise BadImage(f"it is too large: {size >> 20} MiB, where the most is {MAX_IMAGE_BYTES >> 20}")

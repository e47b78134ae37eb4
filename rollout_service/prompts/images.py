"""A row's images. Every layout is brought to one: `<image>` in the text, and the images in the metadata.

A table is the same for any model, so a row's images stay as it gives them until it is rendered.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from rollout_service.config.paths import is_pattern
from rollout_service.config.prompts import PromptsConfig
from rollout_service.images.sources import is_embedded, is_list_of_pixels, looks_like_an_image, unwrapped
from rollout_service.images.vision import BadImage
from rollout_service.model.messages import Part
from rollout_service.model.tokenizer import messages_of
from rollout_service.prompts.messages import IMAGE_PARTS, PLACEHOLDER
from rollout_service.records import Message
from rollout_service.wire import Row, decode_row

_USUAL_FIELDS = ("images", "image")


def move_image_parts(row: Row) -> None:
    """Moves a row's image parts from its messages, where `to_message` has left them, into its metadata."""
    if isinstance(row.prompt, list):
        parts = [part for message in row.prompt for part in message.pop(IMAGE_PARTS, ())]
        if parts:
            row.metadata[IMAGE_PARTS] = parts


def encoded_size(row: Row, source: PromptsConfig) -> int:
    """Estimates the bytes that a row's images take in its JSON."""
    size = 0
    for field in _fields(row, source):
        for value in map(unwrapped, _listed(row.metadata[field])):
            if isinstance(value, bytes):
                size += len(value) * 4 // 3
            elif isinstance(value, str):
                size += len(value)
    return size


def images_of(row: Row, source: PromptsConfig) -> list[object]:
    """Returns a row's images as it gives them, in the order of the prompt. Raises `BadImage`."""
    field = _column(row, source)
    column = _listed(row.metadata[field]) if field else []
    parts = row.metadata.get(IMAGE_PARTS)
    if not parts:
        if field and not column and _placeholders(row):
            raise BadImage(f"its text has {PLACEHOLDER}, and its field {field!r} is empty")
        is_meant = (
            source.image_field or any(map(looks_like_an_image, column)) or (None in column and _placeholders(row))
        )
        return column if is_meant else []
    empty = parts.count(None)
    if empty and empty != len(column):
        raise BadImage(f"its messages have {empty} empty image parts, and the row has {len(column)} images for them")
    rest = iter(column)
    return [next(rest) if part is None else part for part in parts]


def image_field_names(source: PromptsConfig) -> tuple[str, ...]:
    """Returns the names of the fields in which a set's rows may have their images."""
    if source.image_field is False:
        return ()
    return (source.image_field,) if source.image_field else _USUAL_FIELDS


def image_fields(row: Row, source: PromptsConfig) -> list[object]:
    """Returns the values that a row's images would be read from, unchecked."""
    return [row.metadata[field] for field in _fields(row, source)]


def messages_with(row: Row, parts: list[Part]) -> list[Message]:
    """Returns the prompt's messages with these parts for its placeholders, or else before the user's first text."""
    count = _placeholders(row)
    if count and count != len(parts):
        raise BadImage(f"its text has {PLACEHOLDER} {count} times, and the row has {len(parts)} images")
    messages = [dict(message) for message in messages_of(row.prompt, None)]
    if not count:
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"] = PLACEHOLDER * len(parts) + first["content"]
    rest = iter(parts)
    for message in messages:
        if PLACEHOLDER in message["content"]:
            message["content"] = list(_interleaved(message["content"].split(PLACEHOLDER), rest))
    return messages


def without_embedded_images(encoded: bytes, source: PromptsConfig) -> bytes:
    """Returns a row's JSON without the images that are embedded in it, since its group has those. Paths stay."""
    row = decode_row(encoded)
    changed = False
    for field in _fields(row, source):
        values = _listed(row.metadata[field])
        if any(is_embedded(unwrapped(value)) for value in values):
            row.metadata[field] = [None if is_embedded(unwrapped(value)) else value for value in values]
            changed = True
    return msgspec.json.encode(row) if changed else encoded


def folder_of_images(source: PromptsConfig) -> Path:
    """Returns the folder that a set's relative paths start from."""
    path = Path(source.path or source.dataset or ".")
    if is_pattern(path) or not os.path.isdir(path):
        return next((parent for parent in path.parents if os.path.isdir(parent)), Path())
    return path


@contextlib.contextmanager
def naming(number: int, value: object) -> Iterator[None]:
    """Adds an image's number and file name to any `BadImage` that is raised within."""
    try:
        yield
    except BadImage as error:
        inner = unwrapped(value)
        file = f" ({Path(inner).name[:80]})" if isinstance(inner, str) and not is_embedded(inner) else ""
        raise BadImage(f"its image {number}{file}: {error}") from None


def _column(row: Row, source: PromptsConfig) -> str | None:
    names = image_field_names(source)
    present = [key for key in row.metadata if key in names or str(key).strip().casefold() in names]
    return max(present, key=lambda name: bool(row.metadata[name]), default=None)


def _fields(row: Row, source: PromptsConfig) -> list[str]:
    return [field for field in (_column(row, source), IMAGE_PARTS) if field and field in row.metadata]


def _listed(value: Any) -> list[object]:
    """Returns a field's images as a list, also if it holds only one, or a list as JSON text."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, list) and not is_list_of_pixels(value):
        return value
    return [] if value in (None, "") else [value]


def _placeholders(row: Row) -> int:
    return sum(message["content"].count(PLACEHOLDER) for message in messages_of(row.prompt, None))


def _interleaved(texts: list[str], images: Iterator[Part]) -> Iterator[Part]:
    for index, text in enumerate(texts):
        if index:
            yield next(images)
        if text:
            yield {"type": "text", "text": text}

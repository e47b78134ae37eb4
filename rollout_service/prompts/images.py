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
from rollout_service.model.image_parts import Part
from rollout_service.prompts.messages import IMAGE_PARTS, PLACEHOLDER
from rollout_service.records import Message
from rollout_service.wire import Row, decode_row

_USUAL_FIELDS = ("images", "image")


def move_image_parts(row: Row) -> None:
    """From the messages, where `to_message` has left them, into the metadata."""
    if isinstance(row.prompt, list):
        parts = [part for message in row.prompt for part in message.pop(IMAGE_PARTS, ())]
        if parts:
            row.metadata[IMAGE_PARTS] = parts


def encoded_size(row: Row, source: PromptsConfig) -> int:
    """About what its images take of its JSON."""
    size = 0
    for field in _fields(row, source):
        for value in map(unwrapped, _listed(row.metadata[field])):
            if isinstance(value, bytes):
                size += len(value) * 4 // 3
            elif isinstance(value, str):
                size += len(value)
    return size


def images_of(row: Row, source: PromptsConfig) -> list[object]:
    """Each as the row gives it, in the order of the prompt. Raises `BadImage`."""
    field = _column(row, source)
    column = _listed(row.metadata[field]) if field else []
    parts = row.metadata.get(IMAGE_PARTS)
    if not parts:
        if field and not column and _places(row):
            raise BadImage(f"its text has {PLACEHOLDER}, and its field {field!r} is empty")
        is_meant = source.image_field or any(map(looks_like_an_image, column)) or (None in column and _places(row))
        return column if is_meant else []
    empty = parts.count(None)
    if empty and empty != len(column):
        raise BadImage(f"its messages have {empty} empty image parts, and the row has {len(column)} images for them")
    rest = iter(column)
    return [next(rest) if part is None else part for part in parts]


def image_field_names(source: PromptsConfig) -> tuple[str, ...]:
    """The fields in which the set's rows may have their images."""
    if source.image_field is False:
        return ()
    return (source.image_field,) if source.image_field else _USUAL_FIELDS


def image_fields(row: Row, source: PromptsConfig) -> list[object]:
    """The values that its images would be read from, unchecked."""
    return [row.metadata[field] for field in _fields(row, source)]


def messages_with(row: Row, parts: list[Part]) -> list[Message]:
    """The prompt with these parts for its images. With no placeholders, they begin the first message of the user."""
    places = _places(row)
    if places and places != len(parts):
        raise BadImage(f"its text has {PLACEHOLDER} {places} times, and the row has {len(parts)} images")
    messages = [dict(message) for message in _messages(row)]
    if not places:
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"] = PLACEHOLDER * len(parts) + first["content"]
    rest = iter(parts)
    for message in messages:
        if PLACEHOLDER in message["content"]:
            message["content"] = list(_interleaved(message["content"].split(PLACEHOLDER), rest))
    return messages


def without_embedded_images(encoded: bytes, source: PromptsConfig) -> bytes:
    """The row as its group keeps it, beside the images that the model saw. Paths stay."""
    row = decode_row(encoded)
    changed = False
    for field in _fields(row, source):
        values = _listed(row.metadata[field])
        if any(is_embedded(unwrapped(value)) for value in values):
            row.metadata[field] = [None if is_embedded(unwrapped(value)) else value for value in values]
            changed = True
    return msgspec.json.encode(row) if changed else encoded


def folder_of_images(source: PromptsConfig) -> Path:
    """Where relative paths begin."""
    path = Path(source.path or source.dataset or ".")
    if is_pattern(path) or not os.path.isdir(path):
        return next((parent for parent in path.parents if os.path.isdir(parent)), Path())
    return path


@contextlib.contextmanager
def naming(number: int, value: object) -> Iterator[None]:
    """Says in a `BadImage` which of the row's it is about."""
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
    """A table may have had to store the list as JSON text."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, list) and not is_list_of_pixels(value):
        return value
    return [] if value in (None, "") else [value]


def _messages(row: Row) -> list[Message]:
    return [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt


def _places(row: Row) -> int:
    return sum(message["content"].count(PLACEHOLDER) for message in _messages(row))


def _interleaved(texts: list[str], images: Iterator[Part]) -> Iterator[Part]:
    for index, text in enumerate(texts):
        if index:
            yield next(images)
        if text:
            yield {"type": "text", "text": text}

"""Checks what users' code has for the model to read, and makes it fit to send to the worker."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from rollout_service import wire
from rollout_service.errors import describe, encodable, shorten
from rollout_service.images import sources
from rollout_service.images.vision import BadImage
from rollout_service.model.image_parts import Part, has_images, with_image_parts
from rollout_service.records import Message
from rollout_service.usercode.job import JobError

MAX_CHARACTERS = 2**24  # of one observation: more than any context holds, and slow for a worker to handle


def is_observation(result: object) -> bool:
    """Whether a result of `step` is meant as text or messages, and not as a reward."""
    return isinstance(result, str | list) or _is_message(result)


async def observation_in(result: object) -> str | list[Message]:
    """The text, or the messages with their images' bytes. Raises `JobError` if they cannot be used."""
    observation = result if isinstance(result, str) else await _with_images_read(_messages_in(result))
    try:
        if (characters := _characters_in(observation)) > MAX_CHARACTERS:
            raise JobError(f"gave {characters:,} characters at once, where the most is {MAX_CHARACTERS:,}")
        sent = wire.encode(without_surrogates(observation))
        return wire.decode(sent, str) if isinstance(result, str) else wire.decode(sent, list[Message])
    except (TypeError, NotImplementedError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
        raise JobError(f"gave messages that are not plain data: {describe(error)}") from None


def without_surrogates(value: Any) -> Any:
    """A copy of plain data in which each lone surrogate is a question mark."""
    if isinstance(value, Mapping):
        return {without_surrogates(key): without_surrogates(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(without_surrogates, value))
    return encodable(value) if isinstance(value, str) else value


def _characters_in(value: object) -> int:
    if isinstance(value, Mapping):
        return sum(map(_characters_in, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_characters_in, value))
    return len(value) if isinstance(value, str) else 0


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and "role" in value


def _messages_in(result: object) -> list[Message]:
    messages = [result] if isinstance(result, Mapping) else result
    if isinstance(messages, list) and messages and all(map(_is_message, messages)):
        return [dict(message) for message in messages]
    raise JobError(f"returned {shorten(repr(result), 80)}, where text or messages with a role are expected")


async def _with_images_read(messages: list[Message]) -> list[Message]:
    """Reads the images in a thread, since other episodes share this process."""

    def read(part: Part) -> Part:
        return {"type": "image", "image": sources.read(part, Path())}

    if not any(map(has_images, messages)):
        return messages
    try:
        return await asyncio.to_thread(with_image_parts, messages, read)
    except BadImage as error:
        raise JobError(f"gave an image that cannot be used: {error}") from None

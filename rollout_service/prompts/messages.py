"""Reads a prompt that is a conversation: OpenAI's messages or ShareGPT's, as a list or as text."""

import ast
import contextlib
import json
import re
from typing import Any

from rollout_service.errors import shorten
from rollout_service.images.sources import unwrapped
from rollout_service.model.messages import is_image_part
from rollout_service.prompts.values import BadRow, as_text
from rollout_service.records import Message

PLACEHOLDER = "<image>"  # verl's, and LLaVA's
IMAGE_PARTS = "image_parts"  # the key for what a prompt's image parts held. An empty one has None
_SHAREGPT_ROLES = {
    "system": "system",
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "assistant": "assistant",
    "observation": "tool",
    "tool": "tool",
}
BEGINS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_BEGINS_AS_SHAREGPT = re.compile(
    rf"""\s*\[\s*\{{\s*["']from["']\s*:\s*["'](?i:{"|".join(_SHAREGPT_ROLES)})["']\s*,\s*["']value["']\s*:\s*["']"""
)
_BEGINS_AS_OBJECTS = re.compile(r"\s*\[\s*\{")


def is_message(value: object) -> bool:
    """Returns whether a value is a chat message. ShareGPT's needs a known speaker, since data has `from` too."""
    if not isinstance(value, dict):
        return False
    return {"role", "content"} <= value.keys() or ("value" in value and _speaker(value) in _SHAREGPT_ROLES)


def messages_in(text: str) -> object:
    """Returns the messages that a table had to store as text, or else the text. Raises `BadRow` for broken ones."""
    if not _BEGINS_AS_OBJECTS.match(text):
        return text
    value = _literal(text)
    if BEGINS_AS_MESSAGES.match(text) or _BEGINS_AS_SHAREGPT.match(text):
        if value is None:
            raise BadRow("the prompt looks like a list of messages, but is not valid JSON")
        return value
    return value if isinstance(value, list) and is_message(value[0]) else text


def to_message(message: object) -> Message:
    """Returns a message in OpenAI's form, with a role and with text as its content. Raises `BadRow`."""
    if isinstance(message, dict) and message.get("role") is None and "from" in message:
        message = _from_sharegpt(message)
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise BadRow(f"a message needs a role and a content, but one is {shorten(repr(message), 60)}")
    content = as_text(message.get("content"))
    if isinstance(content, list):
        if images := [unwrapped(part) for part in content if is_image_part(part)]:
            message = message | {IMAGE_PARTS: images}
        content = _text_of(content)
    if not isinstance(content, str) and not message.get("tool_calls"):
        raise BadRow(f"a message has no text: {shorten(repr(message), 60)}")
    # An export from Parquet gives every message the fields of all the others, as nulls.
    return {key: value for key, value in message.items() if value is not None} | {"content": content or ""}


def _text_of(parts: list[Any]) -> str:
    """Joins a message's parts into one text, with a placeholder for each image."""
    runs: list[list[str]] = [[]]  # of text, between the images
    for part in parts:
        if is_image_part(part):
            runs.append([])
        elif isinstance(part, dict) and isinstance(part.get("text"), str):
            runs[-1].append(part["text"])
        else:
            raise BadRow(f"a message has a part that is neither text nor an image: {shorten(repr(part), 60)}")
    return PLACEHOLDER.join(map(_kept_apart, runs))


def _literal(text: str) -> object:
    """Parses JSON, or a Python literal as pandas writes it. Returns None if the text is neither."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    return None


def _speaker(message: Message) -> str:
    return str(message.get("from")).lower()


def _from_sharegpt(message: Message) -> Message:
    if _speaker(message) not in _SHAREGPT_ROLES:
        speakers = ", ".join(_SHAREGPT_ROLES)
        raise BadRow(f"a message is from {shorten(repr(message['from']), 40)}, which is none of {speakers}")
    others = {key: value for key, value in message.items() if key not in ("from", "value", "role", "content")}
    return {"role": _SHAREGPT_ROLES[_speaker(message)], "content": message.get("value"), **others}


def _kept_apart(parts: list[str]) -> str:
    """Joins text parts, with a line break between two that have no white space between them."""
    pieces: list[str] = []
    for part in filter(None, parts):
        if pieces and not pieces[-1][-1].isspace() and not part[0].isspace():
            pieces.append("\n")
        pieces.append(part)
    return "".join(pieces)

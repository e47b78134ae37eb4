"""A line for each prompt of a list. Prompts share templates, so a line is taken from where they differ."""

import itertools
import os
from collections.abc import Sequence

import msgspec

from rollout_service.errors import shorten
from rollout_service.records import Message

PREVIEW_CHARACTERS = 160
_SHARED_CHARACTERS = 40  # the most that a preview begins with


def messages_in(prompt: str) -> list[Message] | None:
    """The column has a conversation as JSON. None for a prompt that is plain text."""
    try:
        messages = msgspec.json.decode(prompt, type=list[Message])
    except (msgspec.DecodeError, RecursionError):
        return None
    return messages if messages and all("role" in message for message in messages) else None


def previews(prompts: set[str]) -> dict[str, str]:
    texts = {prompt: _on_one_line(prompt) for prompt in prompts}
    shared = dict.fromkeys(texts.values(), 0)  # the longest start that each has in common with another
    for pair in itertools.pairwise(sorted(shared)):
        length = _shared_start(pair)
        for text in pair:
            shared[text] = max(shared[text], length)
    everywhere = _shared_start(list(shared)) if len(shared) > 1 else 0
    return {prompt: _preview(text, everywhere, shared[text]) for prompt, text in texts.items()}


def _shared_start(texts: Sequence[str]) -> int:
    return len(os.path.commonprefix(texts))  # noqa: RUF071


def _on_one_line(prompt: str) -> str:
    if messages := messages_in(prompt):
        prompt = " ".join(str(message.get("content") or "") for message in messages)
    return " ".join(prompt.split())


def _preview(text: str, everywhere: int, shared: int) -> str:
    """It begins where the prompts begin to differ, unless this one has a twin for too long after that."""
    differs = everywhere if shared - everywhere < PREVIEW_CHARACTERS - 2 * _SHARED_CHARACTERS else shared
    if differs <= _SHARED_CHARACTERS:
        return shorten(text, PREVIEW_CHARACTERS)
    start = differs - _SHARED_CHARACTERS // 2
    start = text.find(" ", start, differs) + 1 or start
    return f"...{shorten(text[start:], PREVIEW_CHARACTERS)}"

"""From a file's record to a `Row`: finding its fields, and filling the template."""

import ast
import decimal
import functools
import json
import math
import re
from typing import Any

from rollout_service.config.schema import PromptsConfig
from rollout_service.errors import shorten
from rollout_service.records import Message
from rollout_service.wire import Row

# Braces after a LaTeX command are text: `\boxed{answer}` must not give the answer away.
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\\[A-Za-z]+\{(?!prompt\})(?!\{)|\{([A-Za-z_][\w.]*)\}")
_LOOKS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


_ABSENT: Any = object()
_USUAL_ANSWER_FIELDS = ("answer", "reward_model.ground_truth", "label")  # ours, verl's and slime's


class BadRow(Exception):
    pass


class BlankRow(BadRow):
    """Real sets have a few. They are skipped and named, where a missing field is a mistake in the config."""


@functools.lru_cache(4096)
def normal(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def key_column(config: PromptsConfig) -> str:
    """A top-level field that every record must have."""
    names = placeholders(config.template or "{prompt}")
    return (config.prompt_field if "prompt" in names or not names else names[0]).partition(".")[0]


@functools.cache
def placeholders(template: str) -> list[str]:
    return [match[1] for match in _PLACEHOLDER.finditer(template) if match[1]]


def to_row(record: Any, config: PromptsConfig, needs_answer: bool) -> Row:
    if isinstance(record, str | list):
        record = {key_column(config): record}
    if not isinstance(record, dict):
        raise BadRow(f"expected an object with a field {config.prompt_field!r}, not {shorten(repr(record), 40)}")
    prompt = _prompt(record, config)
    answer_field, answer = _answer(record, config, needs_answer)
    used = (_key_in(record, config.prompt_field), _key_in(record, answer_field))
    metadata = {key: value for key, value in record.items() if key not in used}
    if "metadata" in metadata and isinstance(nested := _parsed(metadata["metadata"]), dict):
        del metadata["metadata"]
        metadata |= nested
    return Row(prompt, answer, metadata)


def _answer(record: dict[str, Any], config: PromptsConfig, needed: bool) -> tuple[str, Any]:
    for field in (config.answer_field,) if config.answer_field else _USUAL_ANSWER_FIELDS:
        if (answer := _as_text(_find(record, field))) is not _ABSENT:
            return field, answer
    if needed or config.answer_field:
        raise _lacks(record, config.answer_field or "answer", "answer_field")
    return "answer", None


def _prompt(record: dict[str, Any], config: PromptsConfig) -> str | list[Message]:
    template = config.template
    if template and "prompt" not in placeholders(template):
        return _fill(template, record, "")
    prompt = _as_text(_find(record, config.prompt_field))
    if isinstance(prompt, str) and _LOOKS_LIKE_MESSAGES.match(prompt):
        prompt = _messages_in(prompt)
    if prompt is _ABSENT:
        raise _lacks(record, config.prompt_field, "prompt_field")
    if not prompt or (isinstance(prompt, str) and prompt.isspace()):
        raise BlankRow("its prompt is empty")
    if isinstance(prompt, str):
        return _fill(template, record, prompt) if template else prompt
    if not isinstance(prompt, list):
        raise BadRow(f"the prompt is {shorten(repr(prompt), 60)}, where text or a list of messages is expected")
    messages = [_message(message) for message in prompt]
    if template and (users := [message for message in messages if message["role"] == "user"]):
        users[-1]["content"] = _fill(template, record, users[-1]["content"])
    return messages


def _messages_in(text: str) -> Any:
    try:
        return json.loads(text) if _parsed(text) is not text else ast.literal_eval(text.strip())  # pandas writes repr
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise BadRow("the prompt looks like a list of messages, but is not valid JSON") from None


def _message(message: Any) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise BadRow(f"a message needs a role and a content, but one is {shorten(repr(message), 60)}")
    content = _as_text(message.get("content"))
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise BadRow("a message has a part that is not text; image prompts are not supported")
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) and not message.get("tool_calls"):
        raise BadRow(f"a message has no text: {shorten(repr(message), 60)}")
    # Parquet gives every message the fields of all the others, as nulls.
    return {key: value for key, value in message.items() if value is not None} | {"content": content or ""}


def _fill(template: str, record: dict[str, Any], prompt: str) -> str:
    def replacement(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0][0] if match[0] in ("{{", "}}") and "{{" in template else match[0]
        value = prompt if match[1] == "prompt" else _as_text(_find(record, match[1]))
        if value is _ABSENT:
            raise _lacks(record, match[1], "template")
        return "" if value is None else str(value)

    return _PLACEHOLDER.sub(replacement, template)


def _find(record: Any, field: str) -> Any:
    if isinstance(record, dict) and field in record:
        return record[field]
    if isinstance(record, list):
        head, _, rest = field.partition(".")
        item = record[int(head)] if head.isdecimal() and int(head) < len(record) else _ABSENT
        return _find(_parsed(item), rest) if rest else item
    if not isinstance(record, dict):
        return None if record is None else _ABSENT
    if (key := _key_in(record, field)) is not None:
        return record[key]
    head, _, rest = field.partition(".")
    key = _key_in(record, head) if rest else None
    return _ABSENT if key is None else _find(_parsed(record[key]), rest)


def _key_in(record: dict[str, Any], field: str) -> str | None:
    if field in record:
        return field
    matches = [key for key in record if normal(key) == normal(field)]
    if len(matches) > 1:
        raise BadRow(f"both {matches[0]!r} and {matches[1]!r} could be the field {field!r}")
    return matches[0] if matches else None


def _parsed(value: Any) -> Any:
    """A nested value that a table had to store as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith(("{", "[")) else value
    except (ValueError, RecursionError):
        return value


def _as_text(value: Any) -> Any:
    """Numbers become the text that a CSV file would have given."""
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        if not math.isfinite(value):
            return None
        return format(decimal.Decimal(repr(value)).normalize(), "f")
    return str(value) if isinstance(value, int | decimal.Decimal) and not isinstance(value, bool) else value


def _lacks(record: dict[str, Any], field: str, setting: str) -> BadRow:
    return BadRow(f"there is no field {field!r}, only {shorten(', '.join(map(repr, record)), 200)}. Check {setting}")

"""From a file's record to a `Row`: finding its fields, and filling the template."""

import ast
import decimal
import functools
import json
import math
import re
from collections.abc import Iterator

from rollout_service.config.schema import PromptsConfig
from rollout_service.errors import shorten
from rollout_service.records import Message
from rollout_service.wire import NUMBER_TYPES, AnswerType, Row

MAX_ROW_BYTES = 16 * 2**20

Records = Iterator[tuple[str, object]]  # where in the source, such as "line 3", and what stands there
_Record = dict[str, object]

_PLACEHOLDER = re.compile(
    r"\{\{|\}\}"  # doubled braces
    r"|\\[A-Za-z]+\{(?!prompt\})(?!\{)"  # text, after a LaTeX command: `\boxed{answer}` must not give the answer away
    r"|\{([A-Za-z_][\w.]*)\}"  # a field, which is the only group
)
_LOOKS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_ABSENT = object()  # unlike None, which is a field whose value is null
_USUAL_ANSWER_FIELDS = ("answer", "reward_model.ground_truth", "label")  # ours, verl's and slime's


class BadRow(Exception):
    """A record cannot be made into a row. The message says why, and the caller adds where."""


class BlankRow(BadRow):
    """Real sets have a few. They are skipped and named, where a missing field is a mistake in the config."""


@functools.lru_cache(4096)
def normalize(name: str) -> str:
    """Field names match whatever their case, and whatever separates their words."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def key_column(config: PromptsConfig) -> str:
    """A top-level field that every record must have."""
    names = placeholders(config.template or "{prompt}")
    field = config.prompt_field if "prompt" in names or not names else names[0]
    return field.partition(".")[0]


@functools.cache
def placeholders(template: str) -> list[str]:
    """The fields that a template names."""
    return [match[1] for match in _PLACEHOLDER.finditer(template) if match[1]]


def to_row(record: object, config: PromptsConfig, *, needs_answer: bool) -> Row:
    """Finds the prompt and the answer. The record's other fields become the row's metadata."""
    if isinstance(record, str | list):  # a bare prompt
        record = {key_column(config): record}
    if not isinstance(record, dict):
        raise BadRow(f"expected an object with a field {config.prompt_field!r}, not {shorten(repr(record), 40)}")
    prompt = _prompt(record, config)
    answer_field, answer = _answer(record, config, needed=needs_answer)
    used = (_key_in(record, config.prompt_field), _key_in(record, answer_field))
    metadata = {key: value for key, value in record.items() if key not in used}
    if "metadata" in metadata:
        nested = _parsed(metadata["metadata"])
        if isinstance(nested, dict):
            del metadata["metadata"]
            metadata |= nested
    return Row(prompt, _as_text(answer), metadata)


def answer_type(record: object, row: Row, config: PromptsConfig) -> AnswerType:
    """The type of the record's answer, if `to_row` has made text of it."""
    if isinstance(row.answer, str) and isinstance(record, dict):
        _, answer = _answer(record, config, needed=False)
        for name, kind in NUMBER_TYPES.items():
            if isinstance(answer, kind):
                return name
    return AnswerType.UNCHANGED


def _answer(record: _Record, config: PromptsConfig, *, needed: bool) -> tuple[str, object]:
    """Returns the answer's field, and the answer."""
    fields = (config.answer_field,) if config.answer_field else _USUAL_ANSWER_FIELDS
    for field in fields:
        answer = _find(record, field)
        if answer is not _ABSENT:
            return field, answer
    if needed or config.answer_field:
        raise _lacks(record, config.answer_field or "answer", "answer_field")
    return "answer", None


def _prompt(record: _Record, config: PromptsConfig) -> str | list[Message]:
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
    if template:
        user_turns = [message for message in messages if message["role"] == "user"]
        if user_turns:
            user_turns[-1]["content"] = _fill(template, record, user_turns[-1]["content"])
    return messages


def _messages_in(text: str) -> object:
    try:
        parsed = _parsed(text)
        if parsed is not text:
            return parsed
        return ast.literal_eval(text.strip())  # pandas writes repr
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise BadRow("the prompt looks like a list of messages, but is not valid JSON") from None


def _message(message: object) -> Message:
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


def _fill(template: str, record: _Record, prompt: str) -> str:
    def replacement(match: re.Match[str]) -> str:
        field = match[1]
        if not field:
            # In a template that doubles no opening brace, "}}" closes two LaTeX groups.
            is_escape = match[0] in ("{{", "}}") and "{{" in template
            return match[0][0] if is_escape else match[0]
        value = prompt if field == "prompt" else _as_text(_find(record, field))
        if value is _ABSENT:
            raise _lacks(record, field, "template")
        return "" if value is None else str(value)

    return _PLACEHOLDER.sub(replacement, template)


def _find(value: object, field: str) -> object:
    """Follows a dotted name through objects and lists. Gives `_ABSENT` if it leads nowhere."""
    if isinstance(value, dict):
        if field in value:
            return value[field]
        key = _key_in(value, field)  # a column's own name may have dots
        if key is not None:
            return value[key]
        head, _, rest = field.partition(".")
        key = _key_in(value, head) if rest else None
        return _ABSENT if key is None else _find(_parsed(value[key]), rest)
    if isinstance(value, list):
        head, _, rest = field.partition(".")
        if not head.isdecimal() or int(head) >= len(value):
            return _ABSENT
        item = value[int(head)]
        return _find(_parsed(item), rest) if rest else item
    return None if value is None else _ABSENT


def _key_in(record: _Record, field: str) -> str | None:
    """The record's own spelling of a field's name."""
    if field in record:
        return field
    matches = [key for key in record if normalize(key) == normalize(field)]
    if len(matches) > 1:
        raise BadRow(f"both {matches[0]!r} and {matches[1]!r} could be the field {field!r}")
    return matches[0] if matches else None


def _parsed(value: object) -> object:
    """A nested value that a table had to store as JSON text. Any other value comes back as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("{", "[")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _as_text(value: object) -> object:
    """Numbers become the text that a CSV file would have given."""
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        if not math.isfinite(value):
            return None
        return format(decimal.Decimal(repr(value)).normalize(), "f")  # no exponent, and no trailing ".0"
    if isinstance(value, int | decimal.Decimal) and not isinstance(value, bool):
        return str(value)
    return value


def _lacks(record: _Record, field: str, setting: str) -> BadRow:
    present = shorten(", ".join(map(repr, record)), 200)
    return BadRow(f"there is no field {field!r}, only {present}. Check {setting}")

"""Turns a file's record into a `Row`, by finding its fields and filling in the template."""

import functools
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from rollout_service.config.prompts import PromptsConfig
from rollout_service.errors import shorten
from rollout_service.prompts import images
from rollout_service.prompts.messages import messages_in, to_message
from rollout_service.prompts.values import BadRow, BlankRow, Unpadded, as_text
from rollout_service.records import Message
from rollout_service.wire import NUMBER_TYPES, AnswerType, Row

MAX_ROW_BYTES = 16 * 2**20

Records = Iterator[tuple[str, object]]  # where in the source, such as "line 3", and what stands there
_Record = dict[str, object]

_ABSENT = object()  # unlike None, which is a field whose value is null
_USUAL_ANSWER_FIELDS = ("answer", "reward_model.ground_truth", "label")  # ours, verl's and slime's
_FIELD = r"\{([A-Za-z_][\w.]*)\}"
_TOKEN = re.compile(
    r"\\[A-Za-z]+\{(?!prompt\})(?!\{)"  # text, after a LaTeX command: `\boxed{answer}` must not give the answer away
    rf"|\{{\{{|{_FIELD}|.",
    re.DOTALL,
)
_NUMERATOR = re.compile(r"\\[dt]?(?:frac|binom)\{[^{}]*\}$")


class Template(NamedTuple):
    """A parsed template, with a text before each field and one after the last."""

    texts: list[str]
    fields: list[str]


class _WithPrefix(msgspec.Struct):
    assistant_prefix: str | None = None


@functools.lru_cache(4096)
def normalize(name: str) -> str:
    """Returns a field's name in the form that is compared, where case and word separators do not matter."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


@functools.cache
def parse_template(template: str) -> Template:
    """Splits a template at its fields. Braces of JSON and LaTeX are text, and doubled ones stand for one."""
    parsed = Template([""], [])
    opened = []  # for each brace that is still open, whether it was doubled
    position = 0
    while token := _TOKEN.match(template, position):
        text = token[0]
        position = token.end()
        is_denominator = token[1] != "prompt" and _NUMERATOR.search(template, 0, token.start())
        if token[1] and not is_denominator:
            parsed.fields.append(token[1])
            parsed.texts.append("")
            continue
        if text.endswith("{"):
            opened.append(text == "{{")
        elif text == "}":
            closes_single = bool(opened) and not opened.pop()
            if not closes_single and "{{" in template and template.startswith("}", position):
                position += 1
        parsed.texts[-1] += "{" if text == "{{" else text
    return parsed


def key_column(config: PromptsConfig) -> str:
    """Returns the name of a top-level field that every record of the set must have."""
    names = parse_template(config.template or "{prompt}").fields
    field = config.prompt_field if "prompt" in names or not names else names[0]
    return field.partition(".")[0]


def to_row(record: object, config: PromptsConfig, *, needs_answer: bool) -> Row:
    """Makes a row of a record's prompt and answer. The record's other fields become the row's metadata."""
    record = with_fields(record, config)
    prompt = _prompt(record, config)
    answer_field, answer = _answer(record, config, needed=needs_answer)
    used = (_key_in(record, config.prompt_field), _key_in(record, answer_field))
    metadata = {key: value for key, value in record.items() if key not in used}
    if "metadata" in metadata:
        nested = _parsed(metadata["metadata"])
        if isinstance(nested, dict):
            del metadata["metadata"]
            metadata |= nested
    if config.image_field:
        if not (key := _key_in(metadata, config.image_field)):
            raise _lacks(record, config.image_field, "image_field")
        metadata[config.image_field] = metadata.pop(key)
    row = Row(prompt, as_text(answer), metadata)
    images.move_image_parts(row)
    if metadata and images.encoded_size(row, config) > MAX_ROW_BYTES:
        raise BlankRow(f"its images are too large: a row holds {MAX_ROW_BYTES >> 20} MiB of base64. Give them as paths")
    return row


def answer_type(record: object, row: Row, config: PromptsConfig) -> AnswerType:
    """Returns the numeric type of the record's answer, if `to_row` has made text of it."""
    if isinstance(row.answer, str) and isinstance(record, dict):
        _, answer = _answer(record, config, needed=False)
        for name, kind in NUMBER_TYPES.items():
            if isinstance(answer, kind):
                return name
    return AnswerType.UNCHANGED


def filled_prefix(prefix: str, record: object, config: PromptsConfig) -> str:
    """Returns an `assistant_prefix` with this record's fields filled in."""
    record = with_fields(record, config)
    template = parse_template(prefix)
    prompt = _prompt_text(record, config) if "prompt" in template.fields else ""
    return _fill(template, record, prompt, setting="assistant_prefix")


def with_prefix(row: bytes, prefix: str) -> bytes:
    """Adds a filled `assistant_prefix` to a row's JSON, under a key that `Row` ignores."""
    return b'%b,"assistant_prefix":%b}' % (row.removesuffix(b"}"), msgspec.json.encode(prefix))


def prefix_in(row: bytes, configured: str | None) -> str | None:
    """Returns the `assistant_prefix` that was filled in for this row, or else the configured one."""
    if not configured:
        return None
    own = msgspec.json.decode(row, type=_WithPrefix).assistant_prefix
    return configured if own is None else own


def filled_word(template: str, fields: _Record, *, setting: str) -> str:
    """Fills a row's fields into a path or a command's word. Raises `BadRow` if one is missing or empty."""
    parsed = parse_template(template)
    for field in parsed.fields:
        if field_in(fields, field, setting=setting) in (None, ""):
            raise BadRow(f"its field {field!r}, for {setting}, is empty")
    return _fill(parsed, fields, "", setting=setting)


def field_in(fields: _Record, field: str, *, setting: str) -> object:
    """Returns the value of a row's field, which may have a dotted name. Raises `BadRow` if there is none."""
    if (value := _find(fields, field)) is _ABSENT:
        raise _lacks(fields, field, setting)
    return value


def with_fields(record: object, config: PromptsConfig) -> _Record:
    """Returns the record as a dict. Raises `BadRow` unless it is one, or is a bare prompt."""
    if isinstance(record, str | list):  # a bare prompt
        return {key_column(config): record}
    if not isinstance(record, dict):
        raise BadRow(f"expected an object with a field {config.prompt_field!r}, not {shorten(repr(record), 40)}")
    return record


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
    template = parse_template(config.template or "{prompt}")
    if "prompt" not in template.fields:
        return _fill(template, record, "", setting="template")
    prompt = _bare_prompt(record, config)
    if isinstance(prompt, str):
        return _fill(template, record, prompt, setting="template") if config.template else prompt
    if config.template and (last := last_user_message(prompt)):
        last["content"] = _fill(template, record, last["content"], setting="template")
    return prompt


def _bare_prompt(record: _Record, config: PromptsConfig) -> str | list[Message]:
    prompt = as_text(field_in(record, config.prompt_field, setting="prompt_field"))
    if isinstance(prompt, str):
        prompt = messages_in(prompt)
    if not prompt or (isinstance(prompt, str) and prompt.isspace()):
        raise BlankRow("its prompt is empty")
    if isinstance(prompt, str):
        return prompt
    if not isinstance(prompt, list):
        raise BadRow(f"the prompt is {shorten(repr(prompt), 60)}, where text or a list of messages is expected")
    return [to_message(message) for message in prompt]


def last_user_message(messages: list[Message]) -> Message | None:
    return next((message for message in reversed(messages) if message["role"] == "user"), None)


def _prompt_text(record: _Record, config: PromptsConfig) -> str:
    """Returns the text that `{prompt}` stands for: the prompt, or its last message from the user."""
    prompt = _bare_prompt(record, config)
    return prompt if isinstance(prompt, str) else (last_user_message(prompt) or {}).get("content", "")


def _fill(template: Template, record: _Record, prompt: str, *, setting: str) -> str:
    pieces = [template.texts[0]]
    for field, text in zip(template.fields, template.texts[1:], strict=True):
        value = prompt if field == "prompt" else as_text(field_in(record, field, setting=setting))
        pieces += ["" if value is None else str(value), text]
    return "".join(pieces)


def _find(value: object, field: str) -> object:
    """Follows a dotted name through objects and lists. Gives `_ABSENT` if it leads nowhere."""
    if isinstance(value, Unpadded):
        value = value.padded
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
    """Returns the record's own spelling of a field's name, or None if it lacks the field."""
    if field in record:
        return field
    matches = [key for key in record if normalize(key) == normalize(field)]
    if len(matches) > 1:
        raise BadRow(f"both {matches[0]!r} and {matches[1]!r} could be the field {field!r}")
    return matches[0] if matches else None


def _parsed(value: object) -> object:
    """Parses an object or a list that a table had to store as JSON text. Any other value is returned as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("{", "[")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _lacks(record: _Record, field: str, setting: str) -> BadRow:
    present = shorten(", ".join(map(repr, record)), 200)
    return BadRow(f"there is no field {field!r}, only {present}. Check {setting}")

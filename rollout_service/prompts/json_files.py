"""Prompts in JSON. The content tells JSONL from one document, since either may have the other's suffix."""

import json
import re
from pathlib import Path

import msgspec

from rollout_service.errors import ConfigError
from rollout_service.prompts.fields import MAX_ROW_BYTES, Records, normalize
from rollout_service.prompts.messages import is_message
from rollout_service.prompts.text_files import TextFile

MAX_DOCUMENT_CHARACTERS = 2**30
_NOT_WHITESPACE = re.compile(r"[^ \t\n\r]")  # as JSON defines it


def read_records(file: TextFile, column: str) -> Records:
    """`column` is a field that each row has. It tells a row from an object that wraps the rows."""
    beginning = file.read(MAX_ROW_BYTES).lstrip()
    first_line = beginning.partition("\n")[0].strip()
    object_spans_lines = first_line.startswith("{") and not first_line.endswith("}")
    if first_line.startswith("[") or object_spans_lines:
        return _read_document(file, column)
    return _read_jsonl(file, column)


def _read_jsonl(file: TextFile, column: str) -> Records:
    for number, line in enumerate(file.lines(), 1):
        if not line.strip():
            continue
        try:
            record = msgspec.json.decode(line)
        except (msgspec.DecodeError, RecursionError):
            record = _parse_slowly(line.rstrip(), file.path, number)
        if number == 1:  # it may be a whole document on one line
            yield from _rows_in(record, column, "line 1")
        else:
            yield f"line {number}", record


def _parse_slowly(text: str, path: Path, line: int) -> object:
    """Python's parser takes the NaN that Python writes, and says where an error is."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {line}: not valid JSON: {error.msg} (column {error.colno}).") from None
    except (RecursionError, ValueError):
        raise ConfigError(f"{path}, line {line}: nested too deeply, or a number is too long.") from None


def _read_document(file: TextFile, column: str) -> Records:
    """One value that holds the rows, or several values that each span lines."""
    path = file.path
    text = file.read(MAX_DOCUMENT_CHARACTERS + 1)
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise ConfigError(f"{path}: a JSON document may have at most 1 GiB. Save it as JSONL or Parquet.")
    decoder = json.JSONDecoder()
    values = []
    position = 0
    try:
        while next_value := _NOT_WHITESPACE.search(text, position):
            value, position = decoder.raw_decode(text, next_value.start())
            values.append(value)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: not valid JSON: {error.msg} (column {error.colno}).") from None
    except (RecursionError, ValueError):
        raise ConfigError(f"{path}: nested too deeply, or a number is too long.") from None
    yield from _rows_in(values[0] if len(values) == 1 else values, column, "row 1")


def _rows_in(value: object, column: str, where: str) -> Records:
    """Exports often wrap their rows, as in {"data": [...]}. `where` is for a value that is a single row."""
    if isinstance(value, dict) and not _has_column(value, column):
        lists = [item for item in value.values() if _has_column(_first_item(item), column)]
        if len(lists) == 1:
            value = lists[0]
    if isinstance(value, list) and not is_message(_first_item(value)):  # a list of messages is one prompt
        for number, row in enumerate(value, 1):
            yield f"row {number}", row
    else:
        yield where, value


def _first_item(value: object) -> object:
    return value[0] if isinstance(value, list) and value else None


def _has_column(value: object, column: str) -> bool:
    return isinstance(value, dict) and normalize(column) in map(normalize, value)

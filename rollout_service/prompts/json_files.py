"""Prompts in JSON. The content tells JSONL from one document, since either may have the other's suffix."""

import collections
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import msgspec

from rollout_service.errors import ConfigError
from rollout_service.prompts.fields import MAX_ROW_BYTES, Records, normalize
from rollout_service.prompts.messages import is_message
from rollout_service.prompts.text_files import ROW_TOO_LARGE, TextFile

MAX_WRAPPER_KEYS = 1000  # of the object around the rows of a document that is larger than a row
_AHEAD = MAX_ROW_BYTES + 1  # characters after the position, unless the file ends sooner
_NOT_WHITESPACE = re.compile(r"[^ \t\n\r]")  # as JSON defines it
_LONGEST_TOKEN = 16  # apart from text: an error this near the end of what has been read may come from the cut


class _JsonStream:
    """A JSON document that is read value by value, so that no more than a row's worth of it is in memory.

    Each method raises `ConfigError`, with the line, for what is not valid JSON.
    """

    def __init__(self, opened: TextIO, path: Path) -> None:
        self._opened = opened
        self._path = path
        self._decoder = json.JSONDecoder()
        self._text = opened.read(_AHEAD).removeprefix("\ufeff")
        self._position = 0
        self._lines_before = 0
        self._columns_before = 0  # of the line in which the text begins
        self._has_all = False

    def peek(self) -> str:
        """Returns the next character that is not whitespace, or an empty string at the end."""
        while True:
            self._read_ahead()
            if found := _NOT_WHITESPACE.search(self._text, self._position):
                self._position = found.start()
                return found[0]
            self._position = len(self._text)
            if self._has_all:
                return ""

    def value(self, advice: str = "") -> object:
        """Reads the next value, which may be as large as a row. `advice` ends the error for one that is larger."""
        self.peek()
        self._read_ahead()
        try:
            value, self._position = self._decoder.raw_decode(self._text, self._position)
        except json.JSONDecodeError as error:
            is_cut = error.pos > len(self._text) - _LONGEST_TOKEN or error.msg.startswith("Unterminated string")
            if is_cut and not self._has_all:
                line = self._line_at(self._position)
                raise ConfigError(f"{self._path}, line {line}: {ROW_TOO_LARGE}.{advice}") from None
            raise self._invalid(error.msg, error.pos) from None
        except (RecursionError, ValueError):
            raise ConfigError(f"{self._path}: nested too deeply, or a number is too long.") from None
        return value

    def values(self) -> Iterator[object]:
        """Yields the values that follow one another to the end of the file."""
        while self.peek():
            yield self.value()

    def items(self) -> Iterator[object]:
        """Yields the items of the list that comes next."""
        for _ in self._entries("[", "]"):
            yield self.value()

    def keys(self) -> Iterator[object]:
        """Yields the keys of the object that comes next. The caller must read each one's value."""
        for _ in self._entries("{", "}"):
            if self.peek() != '"':
                raise self._invalid("Expecting property name enclosed in double quotes", self._position)
            key = self.value()
            self._take(":")
            yield key

    def first_item(self) -> object:
        """Returns the first item of the list that comes next, without moving on, or None if there is none."""
        if self.peek() != "[":
            return None
        self._read_ahead()
        first = _NOT_WHITESPACE.search(self._text, self._position + 1)
        try:
            return first and self._decoder.raw_decode(self._text, first.start())[0]
        except (RecursionError, ValueError):  # reading it will say why
            return None

    def expect_end(self) -> None:
        if self.peek():
            raise self._invalid("Extra data", self._position)

    def _entries(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        if self.peek() != closing:
            yield
            while self.peek() != closing:
                self._take(",")
                yield
        self._position += 1

    def _take(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._invalid(f"Expecting {mark!r} delimiter", self._position)
        self._position += 1

    def _read_ahead(self) -> None:
        if self._has_all or len(self._text) - self._position >= _AHEAD:
            return
        self._lines_before = self._line_at(self._position) - 1
        self._columns_before = self._column_at(self._position) - 1
        wanted = _AHEAD - (len(self._text) - self._position) + _AHEAD // 4
        more = self._opened.read(wanted)
        self._has_all = len(more) < wanted
        self._text = self._text[self._position :] + more
        self._position = 0

    def _line_at(self, position: int) -> int:
        return self._lines_before + self._text.count("\n", 0, position) + 1

    def _column_at(self, position: int) -> int:
        line_break = self._text.rfind("\n", 0, position)
        return position - line_break + (self._columns_before if line_break < 0 else 0)

    def _invalid(self, cause: str, position: int) -> ConfigError:
        line = self._line_at(position)
        return ConfigError(f"{self._path}, line {line}: not valid JSON: {cause} (column {self._column_at(position)}).")


def is_document(file: TextFile) -> bool:
    """Returns whether a file is one JSON document, or values that span lines, and so not JSONL."""
    beginning = file.read(MAX_ROW_BYTES + 1)
    first_line, line_break, _ = beginning.lstrip().partition("\n")
    is_whole = bool(line_break) or len(beginning) <= MAX_ROW_BYTES
    first_line = first_line.strip()
    return first_line.startswith("[") or (first_line.startswith("{") and not (is_whole and first_line.endswith("}")))


def read_records(file: TextFile, column: str) -> Records:
    """Yields the rows of a JSON or JSONL file. `column` is a field that tells a row from an object around the rows."""
    return _read_document(file, column) if is_document(file) else _read_jsonl(file, column)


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
    """Parses a line that msgspec refused. Python's parser accepts NaN, and says where an error is."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {line}: not valid JSON: {error.msg} (column {error.colno}).") from None
    except (RecursionError, ValueError):
        raise ConfigError(f"{path}, line {line}: nested too deeply, or a number is too long.") from None


def _read_document(file: TextFile, column: str) -> Records:
    """Yields the rows of one JSON value that holds them, or of several values that each span lines."""
    is_small = len(file.read(MAX_ROW_BYTES + 1)) <= MAX_ROW_BYTES
    key = None if is_small else _key_of_rows(file, column)
    with file.open() as opened:
        stream = _JsonStream(opened, file.path)
        if is_small:
            values = list(stream.values())
            yield from _rows_in(values[0] if len(values) == 1 else values, column, "row 1")
            return
        for number, row in enumerate(_streamed_rows(stream, key), 1):
            yield f"row {number}", row


def _streamed_rows(stream: _JsonStream, key: object) -> Iterator[object]:
    """Yields a large document's rows: those under `key`, or else a list's items, or else its top-level values."""
    if key is not None:
        for each in stream.keys():  # noqa: SIM118  # it is no dict
            if each == key:
                yield from stream.items()
                return
            stream.value()
    elif stream.peek() == "[" and not is_message(stream.first_item()):
        yield from stream.items()
        stream.expect_end()
    else:
        yield from stream.values()


def _key_of_rows(file: TextFile, column: str) -> object:
    """Returns the key under which a large document wraps its rows, or None. A second such key is refused."""
    found = None
    with file.open() as opened:
        stream = _JsonStream(opened, file.path)
        if stream.peek() != "{":
            return None
        for key in itertools.islice(stream.keys(), MAX_WRAPPER_KEYS):
            if normalize(str(key)) == normalize(column):  # the object is a row itself
                return None
            if not _has_column(stream.first_item(), column):
                stream.value(f" If {key!r} holds the rows, they have no field {column!r}: check prompt_field.")
            elif found is not None:
                raise ConfigError(f"{file.path}: both {found!r} and {key!r} hold rows. Save one of them as JSONL.")
            else:
                found = key
                collections.deque(stream.items(), maxlen=0)
        return None if stream.peek() else found


def _rows_in(value: object, column: str, where: str) -> Records:
    """Yields the rows in a JSON value: a list, a wrapper such as {"data": [...]}, or one row, placed at `where`."""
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

"""A JSON document that is read value by value, so that no more than a row's worth of it is in memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from rollout_service.errors import ConfigError
from rollout_service.prompts.fields import MAX_ROW_BYTES
from rollout_service.prompts.text_files import ROW_TOO_LARGE

_AHEAD = MAX_ROW_BYTES + 1  # characters after the position, unless the file ends sooner
_NOT_WHITESPACE = re.compile(r"[^ \t\n\r]")  # as JSON defines it
_LONGEST_TOKEN = 16  # apart from text: an error this near the end of what has been read may come from the cut


class JsonStream:
    """Reads from an open file. Each method raises `ConfigError`, with the line, for what is not valid JSON."""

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
        """The next character that is not whitespace. Empty at the end."""
        while True:
            self._read_ahead()
            if found := _NOT_WHITESPACE.search(self._text, self._position):
                self._position = found.start()
                return found[0]
            self._position = len(self._text)
            if self._has_all:
                return ""

    def value(self, advice: str = "") -> object:
        """The next value, which may be as large as a row. `advice` ends the error for one that is larger."""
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
        """The values that follow one another to the end of the file."""
        while self.peek():
            yield self.value()

    def items(self) -> Iterator[object]:
        """The items of the list that comes next."""
        for _ in self._entries("[", "]"):
            yield self.value()

    def keys(self) -> Iterator[object]:
        """The keys of the object that comes next. The caller reads each one's value."""
        for _ in self._entries("{", "}"):
            if self.peek() != '"':
                raise self._invalid("Expecting property name enclosed in double quotes", self._position)
            key = self.value()
            self._take(":")
            yield key

    def first_item(self) -> object:
        """The first item of the list that comes next, which stays unread. None if there is none."""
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

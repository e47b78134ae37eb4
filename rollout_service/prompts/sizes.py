"""The limits of a prompt set, and a quick look that refuses an oversized file before its rows are parsed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from rollout_service.errors import ConfigError
from rollout_service.prompts.fields import MAX_ROW_BYTES
from rollout_service.prompts.text_files import ROW_TOO_LARGE, TextFile

MAX_ROWS = 20_000_000  # of one set
# A file that unpacks to more than this may be only so many times its own size. Real text shrinks 3 to 50 times.
LARGE_BYTES = 512 * 2**20
MAX_TEXT_EXPANSION = 200
# A file with more rows than this may have only so many for each of its bytes. More can only be one row, repeated.
MANY_ROWS = 2_000_000
MAX_ROWS_IN_A_BYTE = 10
_CHUNK_CHARACTERS = 2**20
_NOT_CSV_SYNTAX = bytes(set(range(256)) - set(b'"\n'))
_NOT_JSON_SYNTAX = bytes(set(range(256)) - set(b'"[]{},'))

Layout = Literal["lines", "table", "document"]


@dataclass
class Allowance:
    """The rows and the text that the files of one set, or of one upload, may still have."""

    rows: int = MAX_ROWS
    characters: float = float("inf")
    refusal: str = f"a set may have at most {MAX_ROWS:,} rows. Split it, or set `limit`."

    def spend(self, path: Path, rows: int, characters: int = 0) -> None:
        """Raises `ConfigError` once there are too many."""
        self.rows -= rows
        self.characters -= characters
        if self.rows < 0 or self.characters < 0:
            raise ConfigError(f"{path}: {self.refusal}")


def refuse_expansion(path: Path, unpacked: int, times: int) -> None:
    """Raises `ConfigError` if the file has unpacked to a large size, and to more than so many times its own."""
    if unpacked > LARGE_BYTES and unpacked > times * path.stat().st_size:
        raise ConfigError(
            f"{path}: it unpacks to over {LARGE_BYTES >> 20} MiB, and over {times} times its own size. "
            "If that is meant, save it as JSONL without compression."
        )


def refuse_repetition(path: Path, rows: int) -> None:
    """Raises `ConfigError` if the file has far more rows than distinct ones could fit in its size."""
    if rows > MANY_ROWS and rows > MAX_ROWS_IN_A_BYTE * path.stat().st_size:
        raise ConfigError(
            f"{path}: it unpacks to over {MANY_ROWS:,} rows, and over {MAX_ROWS_IN_A_BYTE} for each of its bytes. "
            "Rows need no repeating, since a set is cycled."
        )


def measure_text(file: TextFile, layout: Layout, allowance: Allowance) -> None:
    """Counts a file's rows at about the speed of the disk. Raises `ConfigError` at the first limit that is passed."""
    counters = {"table": _Quotes().line_breaks, "document": _DocumentRows().count}
    unpacked = 0
    all_rows = 0
    line = 1
    unbroken = 0  # characters since the last chunk in which a row may have ended
    with file.open(errors="replace") as opened:
        while chunk := opened.read(_CHUNK_CHARACTERS):
            data = chunk.encode(errors="replace")
            breaks = data.count(b"\n")
            rows = counters[layout](data) if layout in counters else breaks
            line += breaks
            all_rows += rows
            unpacked += len(chunk)
            # A stray quote hides a table's row ends from this count, though not from its reader.
            unbroken = 0 if (rows if layout == "document" else breaks) else unbroken + len(chunk)
            if unbroken > MAX_ROW_BYTES:
                raise ConfigError(f"{file.path}, line {line}: {ROW_TOO_LARGE}.")
            allowance.spend(file.path, rows, len(chunk))
            refuse_repetition(file.path, all_rows)
            refuse_expansion(file.path, unpacked, MAX_TEXT_EXPANSION)


class _Quotes:
    """Tracks which characters are within double quotes, from chunk to chunk."""

    def __init__(self) -> None:
        self._is_open = False

    def outside(self, marks: bytes) -> NDArray[np.uint8]:
        """Returns the characters of the next chunk that are not within quotes."""
        codes = np.frombuffer(marks, np.uint8)
        quoted = np.logical_xor.accumulate(np.concatenate([[self._is_open], codes == ord('"')]))
        self._is_open = bool(quoted[-1])
        return codes[~quoted[1:]]

    def line_breaks(self, data: bytes) -> int:
        """Counts the next chunk's line breaks that are not within quotes, which end a table's rows."""
        return int(np.count_nonzero(self.outside(data.translate(None, _NOT_CSV_SYNTAX)) == ord("\n")))


class _DocumentRows:
    """Counts the top-level values, and the items of the list that is the document or that an object wraps."""

    def __init__(self) -> None:
        self._quotes = _Quotes()
        self._backslash = b""  # that the last chunk ended in
        self._depth = 0
        self._depth_of_rows: int | None = None

    def count(self, data: bytes) -> int:
        data = self._backslash + data
        if b"\\" in data:
            data = data.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        self._backslash = b"\\" if data.endswith(b"\\") else b""
        marks = self._quotes.outside(data.translate(None, _NOT_JSON_SYNTAX))
        if not len(marks):
            return 0
        if self._depth_of_rows is None:
            self._depth_of_rows = 2 if marks[0] == ord("{") else 1
        opens = (marks == ord("[")) | (marks == ord("{"))
        closes = (marks == ord("]")) | (marks == ord("}"))
        depths = self._depth + np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32)
        self._depth = int(depths[-1])
        values = int(np.count_nonzero(closes & (depths == 0)))
        if values:  # the first has ended, so it wraps no rows
            self._depth_of_rows = 0
        return values + int(np.count_nonzero((marks == ord(",")) & (depths == self._depth_of_rows)))

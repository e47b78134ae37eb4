"""Text as editors save it: in any Unicode encoding, with or without a byte-order mark, and perhaps gzipped."""

import gzip
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from rollout_service.errors import ConfigError
from rollout_service.prompts.fields import MAX_ROW_BYTES

_GZIP_MAGIC = b"\x1f\x8b"


def open_text(path: Path, errors: str = "strict") -> TextIO:
    """The file's first bytes decide how it is read, whatever its name says."""
    with _open_bytes(path) as file:
        encoding = json.detect_encoding(file.read(4))
    return io.TextIOWrapper(_open_bytes(path), encoding, errors)


def read_lines(path: Path) -> Iterator[str]:
    """Refuses an over-long line without reading all of it."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), ""), 1):
            if len(line) > MAX_ROW_BYTES:
                raise ConfigError(f"{path}, line {number}: a row may have at most {MAX_ROW_BYTES >> 20} MiB.")
            yield line.removeprefix("\ufeff")  # files that were joined have marks in the middle


def undecodable_line(path: Path) -> int:
    """The number of the first line that is not text. A decoder's own error gives only a place in its buffer."""
    with open_text(path, errors="replace") as file:
        return next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)


def _open_bytes(path: Path) -> gzip.GzipFile | io.BufferedReader:
    with path.open("rb") as file:
        zipped = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    return gzip.open(path, "rb") if zipped else path.open("rb")

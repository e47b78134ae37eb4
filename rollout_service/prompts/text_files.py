"""Text as editors save it: Unicode with or without a byte-order mark, or a named encoding, and perhaps compressed."""

import contextlib
import gzip
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TextIO

from rollout_service.errors import ConfigError
from rollout_service.prompts.fields import MAX_ROW_BYTES

ROW_TOO_LARGE = f"a row may have at most {MAX_ROW_BYTES >> 20} MiB"
_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGICS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd begins with a frame that holds no data
_CHECKED_CHARACTERS = 2**16
_HIGH_BYTE = re.compile("[\x00-\x06]")  # of a Latin, Greek, Cyrillic, Hebrew or Arabic letter in UTF-16


@dataclass(frozen=True)
class TextFile:
    """A text file of prompts. Its first bytes decide the compression, and also the encoding unless one is given."""

    path: Path
    encoding: str | None

    def open(self, errors: str = "strict") -> TextIO:
        with self._open_bytes() as file:
            encoding = self.encoding or json.detect_encoding(file.read(4))
        return io.TextIOWrapper(self._open_bytes(), encoding, errors)

    def read(self, characters: int) -> str:
        """Returns the file's first characters, without a byte-order mark."""
        with self.open() as file:
            return file.read(characters).removeprefix("\ufeff")

    def lines(self) -> Iterator[str]:
        """Yields the file's lines. An over-long one is refused without being read whole."""
        with self.open() as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), ""), 1):
                if len(line) > MAX_ROW_BYTES:
                    raise ConfigError(f"{self.path}, line {number}: {ROW_TOO_LARGE}.")
                yield line.removeprefix("\ufeff")  # files that were joined have marks in the middle

    def refuse_if_garbled(self) -> None:
        """Raises `ConfigError` for UTF-16 with no byte-order mark, which may have decoded into nonsense."""
        if self.encoding:
            return
        with self.open() as file:
            head = file.read(_CHECKED_CHARACTERS)
            is_unmarked = file.encoding in ("utf-16-le", "utf-16-be")
        shows_byte_order = head.isascii() or " " in head or "\n" in head
        if _HIGH_BYTE.search(head) or (is_unmarked and not shows_byte_order):
            raise ConfigError(
                f"{self.path}: looks like UTF-16 or UTF-32 with no byte-order mark. Save it as UTF-8, "
                "or give its `encoding`, as in `encoding: utf-16-le`."
            )

    def undecodable(self) -> ConfigError:
        """Returns the error that names the first line that cannot be decoded. A decoder's own error has no line."""
        line = 1
        with contextlib.suppress(UnicodeError), self.open(errors="replace") as file:  # utf-16 insists on its mark
            while chunk := file.read(_CHECKED_CHARACTERS):
                text, is_found, _ = chunk.partition("\ufffd")
                line += text.count("\n")
                if is_found:
                    break
        if self.encoding:
            return ConfigError(f"{self.path}, line {line}: not {self.encoding} text. Check `encoding`.")
        return ConfigError(
            f"{self.path}, line {line}: not Unicode text. Save it as UTF-8, or give its `encoding`, as in "
            "`encoding: cp1252` for Western European Windows."
        )

    def _open_bytes(self) -> IO[bytes]:
        with self.path.open("rb") as file:
            magic = file.read(4)
        if magic in _ZSTD_MAGICS:
            import pyarrow

            return io.BufferedReader(pyarrow.input_stream(self.path, compression="zstd"))
        return io.BufferedReader(gzip.open(self.path)) if magic.startswith(_GZIP_MAGIC) else self.path.open("rb")

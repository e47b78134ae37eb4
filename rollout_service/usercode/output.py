"""The bounded log for what other programs print: engines, agents, rewards, filters and environments."""

import codecs
import contextlib
import logging.handlers
import os
import threading
from pathlib import Path
from typing import IO

from rollout_service.errors import printable

FILE_BYTES = 2**24
_CHUNK_BYTES = 2**16


class OutputLog:
    """A rotating log of two files, each of about `FILE_BYTES` at most. Any thread may write to it."""

    def __init__(self, path: Path, file_bytes: int | None = None) -> None:
        logging.raiseExceptions = False  # a log that cannot be written must not stop the run
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
        self._file = logging.handlers.RotatingFileHandler(
            path, maxBytes=file_bytes or FILE_BYTES, backupCount=1, encoding="utf-8", delay=True
        )
        self._file.terminator = ""

    def write(self, text: str) -> None:
        self._file.handle(logging.makeLogRecord({"msg": text}))

    def follow(self, pipe: IO[bytes]) -> None:
        """Copies a pipe into the log in a background thread, and closes the pipe at its end."""
        threading.Thread(target=self._copy, args=[pipe], daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def _copy(self, pipe: IO[bytes]) -> None:
        with pipe:
            chunks = iter(lambda: os.read(pipe.fileno(), _CHUNK_BYTES), b"")  # a line may have no end
            for text in codecs.iterdecode(chunks, "utf-8", errors="replace"):
                self.write(printable(text))

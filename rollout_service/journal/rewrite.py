"""Writes a journal anew, without what is no longer needed, while records are still added to the old file."""

import os
import threading
from collections.abc import Iterable
from typing import BinaryIO

from rollout_service.errors import storage_errors
from rollout_service.journal.log import FIRST_LINE, Log, close_quietly, framed

# Synced in pieces, because a sync of the live file can wait for whatever else has yet to reach the disk.
PIECE_BYTES = 8 * 2**20


class Rewrite:
    """`records` must say what the log does now. What it gains from here on is copied after them."""

    def __init__(self, log: Log, records: Iterable[bytes]) -> None:
        self._log = log
        self._path = log.path.with_suffix(".new")
        self._copied = log.size  # how much of the old file the new one covers
        self._unsynced = 0
        self.live_bytes = 0  # the new file's size without what is copied, once `records` are written
        self._error: BaseException | None = None
        self._abandoned = False
        with storage_errors(log.path):
            self._file: BinaryIO = self._path.open("wb")
        self._thread = threading.Thread(target=self._write, args=(records,), daemon=True)
        self._thread.start()

    @property
    def ready(self) -> bool:
        """Whether `finish` would not have to wait for the writing thread."""
        return not self._thread.is_alive()

    def finish(self) -> None:
        """Swaps the files, atomically. Nothing may be appended meanwhile."""
        try:
            self._thread.join()
            with storage_errors(self._log.path):
                if self._error:
                    raise self._error
                self._catch_up()
                self._sync()
                self._log.check_in_place()
                self._log.replace_with(self._path)
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Stops the writing thread, and removes the new file unless it has been swapped in."""
        self._abandoned = True
        self._thread.join()
        self._path.unlink(missing_ok=True)
        close_quietly(self._file)

    def _write(self, records: Iterable[bytes]) -> None:
        try:
            self._add(FIRST_LINE)
            for record in records:
                if self._abandoned:
                    return
                self._add(*framed(record))
            self._add(*framed(b""))
            self.live_bytes = self._file.tell()
            self._catch_up()
            self._sync()
        except BaseException as error:
            self._error = error  # `finish` raises it

    def _catch_up(self) -> None:
        """Copies what has been appended to the old file meanwhile."""
        end = self._log.size
        if self._copied >= end:
            return
        with self._log.path.open("rb") as old:
            while self._copied < end and not self._abandoned:
                size = min(end - self._copied, PIECE_BYTES)
                old.seek(self._copied)
                self._add(old.read(size))
                self._copied += size

    def _add(self, *parts: bytes) -> None:
        self._unsynced += sum(map(self._file.write, parts))
        if self._unsynced >= PIECE_BYTES:
            self._sync()

    def _sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._unsynced = 0

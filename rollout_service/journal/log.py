"""An append-only file of checksummed records. docs/reference/formats.md describes the format.

Each record is synced before the next is written, so only the last can be torn. An empty record follows each
sync, which tells damage to the last real record from a write that never finished.
"""

import contextlib
import os
import struct
import threading
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from rollout_service.disk import sync_path
from rollout_service.errors import StorageError, storage_errors

FORMAT = 2
_MAGIC = b"rollout-service journal "
_FIRST_LINE = b"%s%d\n" % (_MAGIC, FORMAT)
_MAX_FIRST_LINE_BYTES = 64
# A header is the size and checksum of the payload, then a checksum of those two.
_SIZE_AND_SUM = struct.Struct("<QI")
_HEADER_SUM = struct.Struct("<I")
_HEADER_SIZE = _SIZE_AND_SUM.size + _HEADER_SUM.size
# A rewrite syncs in pieces, because a sync of the live file can wait for whatever else has yet to reach the disk.
_PIECE_BYTES = 8 * 2**20


def _framed(payload: bytes) -> tuple[bytes, bytes]:
    """Returns a record's header and its payload as two pieces, so that a large payload is not copied."""
    head = _SIZE_AND_SUM.pack(len(payload), zlib.crc32(payload))
    return head + _HEADER_SUM.pack(zlib.crc32(head)), payload


def _payload_size(header: bytes) -> int | None:
    """Returns the payload's size that a header gives, or None if the header is cut short or damaged."""
    head = header[: _SIZE_AND_SUM.size]
    checksum = header[_SIZE_AND_SUM.size :]
    if len(header) != _HEADER_SIZE or _HEADER_SUM.pack(zlib.crc32(head)) != checksum:
        return None
    size, _ = _SIZE_AND_SUM.unpack(head)
    return int(size)


class Log:
    """The journal's file. Only a `Rewrite` makes one, so its first record is never torn."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0  # up to the end of the last whole record
        self._file: BinaryIO | None = None
        self._swapping = threading.Lock()  # while the path and `_file` may differ for a good reason

    def read(self) -> Iterator[bytes]:
        """Yields each payload. A torn last record is dropped, and any other damage raises `StorageError`."""
        if not self.path.exists():
            return
        with storage_errors(self.path), self.path.open("rb") as file:
            self._check_format(file.readline(_MAX_FIRST_LINE_BYTES))
            first = file.tell()
            end = self.path.stat().st_size
            if first == end:
                raise self.damaged(f"at byte {first}")
            while file.tell() < end:
                start = file.tell()
                header = file.read(_HEADER_SIZE)
                size = _payload_size(header)
                payload = b"" if size is None else file.read(size)
                expected_header, _ = _framed(payload)
                if header != expected_header:
                    if start == first or self._has_more(file, start, size):
                        raise self.damaged(f"at byte {start}")
                    return
                if payload:
                    yield payload

    def damaged(self, where: str) -> StorageError:
        """Returns the error that reports damage to the journal, and says how to recover."""
        return StorageError(
            f"{self.path} is damaged {where}. It was left as it is: restore the folder from a backup, "
            "or start a new run_dir with start_step and model set to the trainer's checkpoint."
        )

    def append(self, payload: bytes) -> None:
        """Appends a record, and blocks until it is durable."""
        assert self._file
        with storage_errors(self.path):
            size = sum(map(self._file.write, _framed(payload)))
            self._file.flush()
            os.fsync(self._file.fileno())
            size += sum(map(self._file.write, _framed(b"")))
            self._file.flush()
        self.check_in_place()
        self.size += size  # last of all, since a rewrite copies the file up to here

    def check_in_place(self) -> None:
        """Raises `StorageError` if the file was deleted or replaced, when writes would be lost. Thread-safe."""
        with self._swapping, storage_errors(self.path):
            if self._file and not (self.path.exists() and os.path.samestat(self.path.stat(), self._opened)):
                raise StorageError(f"{self.path} was deleted, moved or replaced while the run was using it.")

    def replace_with(self, draft: Path) -> None:
        """Swaps in a file that has been written anew, and opens it for appending."""
        old_file = self._file
        with self._swapping:
            draft.replace(self.path)
            self._file = self.path.open("ab")
            self._opened = os.fstat(self._file.fileno())
        sync_path(self.path.parent)
        self.size = self._opened.st_size
        if old_file:  # closing the last handle on a large file frees its blocks, which takes a while
            threading.Thread(target=_close_quietly, args=(old_file,), daemon=True).start()

    def close(self) -> None:
        if self._file:
            _close_quietly(self._file)

    def _check_format(self, line: bytes) -> None:
        version = line.removeprefix(_MAGIC).strip()
        if not line.startswith(_MAGIC) or not version.isdigit():
            raise self.damaged("at its start")
        if int(version) > FORMAT:
            raise StorageError(f"{self.path} has format {int(version)}, from a newer release. Upgrade to open it.")

    @staticmethod
    def _has_more(file: BinaryIO, start: int, size: int | None) -> bool:
        """Returns whether anything was written after a bad record. If so, it is damage and not a torn write."""
        if size is not None:
            return bool(file.read(_HEADER_SIZE).strip(b"\0"))  # a torn write may leave zeros
        # With the header lost, the record's end is unknown. An empty record anywhere after it shows a later sync.
        file.seek(start)
        empty_record, _ = _framed(b"")
        return empty_record in file.read()


class Rewrite:
    """Compacts a journal: a thread writes a new file while records are still appended to the old one.

    `records` must hold the log's present state. Whatever the log gains from here on is copied after them.
    """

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
        """Whether the writing thread has ended, so that `finish` would not wait for it."""
        return not self._thread.is_alive()

    def finish(self) -> None:
        """Replaces the journal with the new file, atomically. Nothing may be appended meanwhile."""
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
        _close_quietly(self._file)

    def _write(self, records: Iterable[bytes]) -> None:
        try:
            self._add(_FIRST_LINE)
            for record in records:
                if self._abandoned:
                    return
                self._add(*_framed(record))
            self._add(*_framed(b""))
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
                size = min(end - self._copied, _PIECE_BYTES)
                old.seek(self._copied)
                self._add(old.read(size))
                self._copied += size

    def _add(self, *parts: bytes) -> None:
        self._unsynced += sum(map(self._file.write, parts))
        if self._unsynced >= _PIECE_BYTES:
            self._sync()

    def _sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._unsynced = 0


def _close_quietly(file: BinaryIO) -> None:
    """Closes a file and ignores errors. On a full disk, closing repeats a failure that was already reported."""
    with contextlib.suppress(OSError):
        file.close()

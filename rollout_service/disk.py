"""Writes that survive a power cut, and temporary files that survive a full or a cleaned disk."""

import contextlib
import fcntl
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO


def sync_path(path: Path) -> None:
    """Makes a file's contents durable, or a rename in a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def draft_of(path: Path) -> Path:
    """Where a file is written before it takes its place. Readers of Parquet folders pass over such names."""
    return path.with_name(f".{path.name}.new")


def publish(draft: Path, path: Path) -> None:
    """Readers see the old file or the whole new one, also after a power cut."""
    sync_path(draft)
    draft.replace(path)
    sync_path(path.parent)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, and then publishes that file as `path`."""
    yield draft_of(path)
    publish(draft_of(path), path)


def memory_file() -> IO[bytes]:
    """A file with no name, for processes to share. On Linux it needs no disk."""
    if sys.platform == "linux":
        return open(os.memfd_create("rollout-service"), "w+b")
    return tempfile.TemporaryFile()


@contextlib.contextmanager
def temporary_folder(prefix: str, parent: str | Path | None = None) -> Iterator[Path]:
    """A folder that is removed when the block ends. It is locked, which makes systemd-tmpfiles pass over it."""
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as folder:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # NFS locks no folders
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield Path(folder)
        finally:
            os.close(descriptor)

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
    """Flushes a file's contents to disk, or for a folder, the renames in it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def draft_of(path: Path) -> Path:
    """Returns the hidden name under which a file is written before it is published. Parquet readers ignore it."""
    return path.with_name(f".{path.name}.new")


def publish(draft: Path, path: Path) -> None:
    """Renames a draft to `path` durably, so that readers see the old file or the whole new one, even after a crash."""
    sync_path(draft)
    draft.replace(path)
    sync_path(path.parent)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, and then publishes that file as `path`."""
    yield draft_of(path)
    publish(draft_of(path), path)


def memory_file() -> IO[bytes]:
    """Opens a file with no name, for processes to share. On Linux it needs no disk."""
    if sys.platform == "linux":
        return open(os.memfd_create("rollout-service"), "w+b")
    return tempfile.TemporaryFile()


@contextlib.contextmanager
def temporary_folder(prefix: str, parent: str | Path | None = None) -> Iterator[Path]:
    """Yields a folder that is removed when the block ends. It is locked, so that systemd-tmpfiles leaves it alone."""
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as folder:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # NFS locks no folders
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield Path(folder)
        finally:
            os.close(descriptor)

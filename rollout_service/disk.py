"""Writes that survive a power cut."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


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

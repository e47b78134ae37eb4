"""Writes that survive a power cut."""

import os
from pathlib import Path


def sync_path(path: Path) -> None:
    """Makes a file's contents durable, or a rename in a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

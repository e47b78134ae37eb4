"""Detects when the machine runs out of open files, or of disk space in its temporary folder.

A shortage is measured, and never read from an error's text, which the policy could write to escape a low score.
"""

import contextlib
import functools
import math
import os
import resource
import tempfile
import threading
import time
from dataclasses import dataclass

from rollout_service.errors import open_files_advice

WANTED_FILES = 2**16
RESERVED_FILES = 256  # for Ray, the pools of users' code and the logs
LOOK_SECONDS = 0.1
_LAST_FILES = 8
# A disk counts as full with less than the smaller of these free, since a writer that fails often frees what it wrote.
_LAST_BYTES = 2**26
_LAST_SHARE = 1 / 64


class MachineFailed(Exception):
    """A sample failed because its machine ran short. Its group fails, but the policy and the row are not blamed."""


@dataclass(frozen=True)
class Shortage:
    """A resource that ran out, with a message that says how to mend it."""

    message: str
    used_bytes: int | None = None  # of the disk, if that was full


def raise_file_limit() -> None:
    """Raises this process's limit on open files as far as the hard limit allows, up to `WANTED_FILES`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # the kernel may have a lower limit of its own
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, WANTED_FILES)), hard))


def spare_files() -> int:
    """Returns how many files this process may open for its samples."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(limit - RESERVED_FILES, limit // 4)


class ShortageMonitor:
    """Polls for shortages in a thread of its own, so that a brief one is seen too."""

    def __init__(self) -> None:
        self._folder = tempfile.gettempdir()
        self._latest: tuple[float, Shortage | None] = (-math.inf, None)
        threading.Thread(target=self._watch, name="shortage_monitor", daemon=True).start()

    def since(self, began: float) -> Shortage | None:
        """Returns the latest shortage since this time of `time.monotonic`, or None."""
        self._look()
        seen_at, shortage = self._latest
        return shortage if seen_at >= began else None

    def _watch(self) -> None:
        while True:
            time.sleep(LOOK_SECONDS)
            self._look()

    def _look(self) -> None:
        if shortage := _of_files() or _of_disk(self._folder):
            self._latest = (time.monotonic(), shortage)


@functools.cache
def shortage_monitor() -> ShortageMonitor:
    """Returns this process's monitor, and starts it on the first call."""
    return ShortageMonitor()


def raise_any_shortage(began: float) -> None:
    """Raises `MachineFailed` if there has been a shortage since this time of `time.monotonic`."""
    if shortage := shortage_monitor().since(began):
        raise MachineFailed(shortage.message) from None


def _of_files() -> Shortage | None:
    with contextlib.suppress(OSError):
        lowest_free = os.open(os.devnull, os.O_RDONLY)
        os.close(lowest_free)
        if lowest_free + _LAST_FILES < resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
            return None
    return Shortage(f"the worker ran out of open files. {open_files_advice()}")


def _of_disk(folder: str) -> Shortage | None:
    try:
        os.makedirs(folder, 0o700, exist_ok=True)  # a cleaner may have removed it, and users' code needs it too
        disk = os.statvfs(folder)
    except OSError as error:
        return Shortage(f"the temporary folder {folder} cannot be used: {error.strerror}. Set TMPDIR to another")
    free = (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize
    lacks_bytes = free < min(_LAST_BYTES, disk.f_blocks * disk.f_frsize * _LAST_SHARE)
    lacks_inodes = disk.f_files and disk.f_ffree < _LAST_FILES  # some file systems do not count them
    if not lacks_bytes and not lacks_inodes:
        return None
    message = f"the disk of the temporary folder {folder} was full. Free some space, or set TMPDIR to a larger disk"
    return Shortage(message, (disk.f_blocks - disk.f_bfree) * disk.f_frsize)

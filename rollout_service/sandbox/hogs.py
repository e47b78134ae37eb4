"""Kills a command that is about to use up the machine's memory or disk, so that its own episode pays and no other.

No fixed limit suits every task, and control groups need rights that the service seldom has. So a command is measured
only once the machine runs short, and is killed if it has taken more than is left.
"""

import contextlib
import os
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

POLL_SECONDS = 0.5
SHORT_MEMORY = 0.15  # of the machine's. Ray kills workers when 5% is left
SHORT_DISK_BYTES = 2**32
MODEST_BYTES = 2**30  # a command that has taken less is never to blame
# The kernel then kills these processes before the service or an engine, as it may in a container with a limit.
KILLED_FIRST = ("/bin/sh", "-c", '{ echo 1000 >/proc/self/oom_score_adj; } 2>/dev/null; exec "$@"', "sh")


@contextlib.contextmanager
def watched(pid: int, folder: Path) -> Iterator[None]:
    """Kills a process and its descendants if they hog memory, or disk space in the folder, before the block ends."""
    ended = threading.Event()
    threading.Thread(target=_watch, args=(psutil.Process(pid), folder, ended), daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _watch(top: psutil.Process, folder: Path, ended: threading.Event) -> None:
    began = time.time()
    while not ended.wait(POLL_SECONDS):
        with contextlib.suppress(psutil.Error, OSError):
            if _hogs_memory(top) or _hogs_disk(folder, began):
                for process in [top, *top.children(recursive=True)]:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                return


def _hogs_memory(top: psutil.Process) -> bool:
    memory = psutil.virtual_memory()
    if memory.available > SHORT_MEMORY * memory.total:
        return False
    taken = 0
    for process in [top, *top.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            usage = process.memory_info()
            taken += usage.rss - getattr(usage, "shared", 0)
    return bool(taken > max(memory.available, MODEST_BYTES))


def _hogs_disk(folder: Path, since: float) -> bool:
    if (free := shutil.disk_usage(folder).free) > SHORT_DISK_BYTES:
        return False
    written = ["find", os.fspath(folder), "-newerct", f"@{since - 1}", "-printf", "%k\n"]
    taken = 1024 * sum(map(int, subprocess.run(written, capture_output=True).stdout.split()))
    return taken > max(free, MODEST_BYTES)

"""File locks, which the system releases when their holder dies."""

import fcntl
import time
from pathlib import Path
from typing import TextIO

from rollout_service.errors import StorageError, storage_errors


def lock(path: Path, patience: float) -> TextIO:
    """The lock is held until the returned file is closed."""
    deadline = time.monotonic() + patience
    with storage_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a")
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return file
            except BlockingIOError:
                if time.monotonic() > deadline:
                    file.close()
                    raise StorageError(
                        f"The run_dir {path.parent} is in use by another service. Stop that one, or use another folder."
                    ) from None
                time.sleep(0.05)

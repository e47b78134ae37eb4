"""File locks, which the system releases when their holder dies."""

import contextlib
from pathlib import Path

import filelock

from rollout_service.errors import StorageError, storage_errors

SERVICE_LOCK = "service.lock"  # in the run folder


def lock(path: Path, timeout: float) -> contextlib.ExitStack:
    """Waits up to `timeout` seconds for an `flock` on `path`. It is held until the result is closed."""
    file_lock = filelock.FileLock(
        path,
        thread_local=False,  # the thread that closes it need not be the one that took it
        fallback_to_soft=False,  # a marker file would outlive a holder that is killed
        preserve_lock_file=True,  # or a waiter that has the file open could lock one that is gone
    )
    held = contextlib.ExitStack()
    with storage_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(file_lock.acquire(timeout))
        except filelock.Timeout:
            raise StorageError(
                f"The run_dir {path.parent} is in use by another service. Stop that one, or use another folder."
            ) from None
    return held

"""Makes and removes episodes' folders, so that none outlasts its process, however that ends."""

import contextlib
import fcntl
import os
import subprocess
import tempfile
from collections.abc import Collection
from pathlib import Path

from rollout_service.errors import InfrastructureError
from rollout_service.sandbox.workspace import WRITABLE
from rollout_service.usercode import lifeline

_PREFIX = "rollout-workspaces-"
_COPY = ("cp", "--recursive", "--no-dereference", "--preserve=mode,timestamps", "--reflink=auto")


class EpisodeFolders:
    """One process's episodes, in a temporary folder that it keeps locked. Making one removes those of the dead."""

    def __init__(self) -> None:
        _remove_abandoned()
        # It gets its name only once it is locked, or another process could take it for abandoned.
        draft = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}")).resolve()
        self._lock = os.open(draft, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self._root = draft.rename(draft.with_name(draft.name.removeprefix(".")))
        self._cleaner = lifeline.clean_up_after_us([], str(self._root))

    def make(self, source: Path | None = None, leave_out: Collection[Path] = ()) -> Path:
        """A new episode's folder, whose workspace is a copy of `source`. Raises `InfrastructureError` or `OSError`."""
        folder = Path(tempfile.mkdtemp(dir=self._root, prefix=""))
        try:
            lay_out(folder, source, leave_out)
        except BaseException:
            remove(folder)
            raise
        return folder

    def close(self) -> None:
        remove(self._root)
        lifeline.kill(self._cleaner)
        os.close(self._lock)


def lay_out(folder: Path, source: Path | None = None, leave_out: Collection[Path] = ()) -> None:
    """Makes an empty folder into an episode's."""
    for name in (*WRITABLE, "playing"):
        (folder / name).mkdir()
    if source:
        _copy(source, folder / "workspace", [path for path in leave_out if source in path.parents])
        if not source.stat().st_mode & 0o200:  # as on a shared, read-only set of tasks
            _unlock(folder / "workspace")


def remove(path: Path) -> None:
    """Removes a file or a folder, however deep it is and whatever modes a command has given it. No link is followed."""
    if subprocess.run(["rm", "-rf", path], stderr=subprocess.DEVNULL).returncode:
        _unlock(path)
        subprocess.run(["rm", "-rf", path], stderr=subprocess.DEVNULL)


def _unlock(folder: Path) -> None:
    """Lets the folder's owner read and change all that is in it."""
    subprocess.run(["chmod", "-R", "u+rwX", folder], stderr=subprocess.DEVNULL)


def _copy(source: Path, target: Path, leave_out: list[Path]) -> None:
    entries = [entry for entry in source.iterdir() if entry not in leave_out] if leave_out else []
    partly = [entry for entry in entries if any(entry in path.parents for path in leave_out)]
    whole = [str(entry) for entry in entries if entry not in partly] if leave_out else [f"{source}/."]
    if (
        whole
        and (
            done := subprocess.run([*_COPY, *whole, target], capture_output=True, text=True, errors="replace")
        ).returncode
    ):
        raise InfrastructureError(f"{source} could not be copied: {done.stderr.strip()[-300:]}")
    for entry in partly:
        (target / entry.name).mkdir()
        _copy(entry, target / entry.name, [path for path in leave_out if entry in path.parents])


def _remove_abandoned() -> None:
    for root in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # it is in use, or another user's
            lock = os.open(root, os.O_RDONLY | os.O_NOFOLLOW)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(lock).st_uid == os.getuid():
                    remove(root)
            finally:
                os.close(lock)

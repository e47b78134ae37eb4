"""Makes and removes episodes' folders, so that none outlasts its process, however that ends."""

import contextlib
import fcntl
import os
import subprocess
import tempfile
import threading
from collections.abc import Collection
from pathlib import Path

from rollout_service.errors import InfrastructureError
from rollout_service.sandbox.workspace import WRITABLE
from rollout_service.usercode import lifeline

_PREFIX = "rollout-workspaces-"
_CANARY = "canary"  # out of the commands' reach, and so old that a cleaner takes it before any other file
_COPY = ("cp", "--recursive", "--no-dereference", "--preserve=mode,timestamps", "--reflink=auto")


class EpisodeFolders:
    """A locked temporary folder for one process's episodes. The constructor removes those of dead processes."""

    def __init__(self) -> None:
        _remove_abandoned()
        self._renewing = threading.Lock()
        self._held = contextlib.ExitStack()
        self._root = self._new_root()

    def make(self, source: Path | None = None, leave_out: Collection[Path] = ()) -> Path:
        """Makes an episode's folder with a copy of `source`. Raises `InfrastructureError` or `OSError`."""
        with self._renewing:
            if not self._root.is_dir():  # the temporary folder has been cleaned
                self._root = self._new_root()
        folder = Path(tempfile.mkdtemp(dir=self._root, prefix=""))
        try:
            (folder / _CANARY).touch()
            os.utime(folder / _CANARY, (0, 0))
            lay_out(folder, source, leave_out)
        except BaseException:
            remove(folder)
            raise
        return folder

    def close(self) -> None:
        remove(self._root)
        self._held.close()

    def _new_root(self) -> Path:
        self._held.close()
        os.makedirs(tempfile.gettempdir(), 0o700, exist_ok=True)
        # It gets its name only once it is locked, or another process could take it for abandoned.
        draft = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}")).resolve()
        lock = os.open(draft, os.O_RDONLY)
        self._held.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX)
        root = draft.rename(draft.with_name(draft.name.removeprefix(".")))
        self._held.callback(lifeline.kill, lifeline.clean_up_after_us([], str(root)))
        return root


def was_cleaned(folder: Path) -> bool:
    """Whether something other than its episode has deleted from an episode's folder."""
    return not (folder / _CANARY).exists()


def bytes_in(folder: Path) -> int:
    """Returns the space that a folder takes on its disk."""
    kibibytes = subprocess.run(["du", "-sk", folder], capture_output=True).stdout.partition(b"\t")[0]
    return int(kibibytes or 0) * 1024


def lay_out(folder: Path, source: Path | None = None, leave_out: Collection[Path] = ()) -> None:
    """Creates an episode's subfolders in an empty folder, and copies `source` into its workspace."""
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
    if whole:
        done = subprocess.run([*_COPY, *whole, target], capture_output=True, text=True, errors="replace")
        if done.returncode:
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

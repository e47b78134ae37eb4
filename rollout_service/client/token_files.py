"""The files by which a service's own user finds its token.

A file is named after the socket that its service listens on, and is locked for as long as that service lives. So a
token is only ever sent to the listener that made it, whatever name led there.
"""

import contextlib
import fcntl
import ipaddress
import os
import socket
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from rollout_service.protocol import token_folder


class TokenFile:
    """A listener's token, on disk from `write` until `remove`."""

    def __init__(self, listener: socket.socket, token: str) -> None:
        self._path = _path_for(*listener.getsockname()[:2])
        self._token = token
        self._file: TextIO | None = None

    def write(self) -> None:
        """Writes the file and locks it. Raises `OSError` if the folder is not this user's alone, or is read-only."""
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        with _tidied_folder():
            self._path.unlink(missing_ok=True)  # the port's last service may not have exited yet
            self._file = open(self._path, "x", opener=lambda path, flags: os.open(path, flags, 0o600))  # noqa: SIM115
            print(self._token, file=self._file, flush=True)
            fcntl.flock(self._file, fcntl.LOCK_EX)

    def restore(self) -> None:
        """Writes the file again if it has been deleted, as cleaners of /tmp do during a long run."""
        if self._file and not self._path.exists():
            self._file.close()
            with contextlib.suppress(OSError):
                self.write()

    def remove(self) -> None:
        """Deletes the file, unless the port's next service has replaced it."""
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
                with _tidied_folder():
                    self._file = None


def token_at(peer: tuple[str, int], own_host: str) -> str | None:
    """The token of this user's live service at `peer`, which a socket has reached from `own_host`."""
    host, port = peer
    hosts = [host]
    if host == own_host or ipaddress.ip_address(host).is_loopback:  # this machine, which may listen on all addresses
        hosts.append("::" if ":" in host else "0.0.0.0")
    for each in hosts:
        with contextlib.suppress(OSError):
            _check_private(token_folder())
            with _path_for(each, port).open() as file:
                if _is_locked(file):
                    return file.read().strip()
    return None


def _path_for(host: str, port: int) -> Path:
    """The path of a listener's token file. It names the network too, since containers may share /tmp."""
    network = 0
    with contextlib.suppress(OSError):
        network = os.stat("/proc/self/ns/net").st_ino
    return token_folder() / f"{host}-{port}.{network}"


@contextlib.contextmanager
def _tidied_folder() -> Iterator[None]:
    """Locks the token folder against other services, and deletes the files of services that have ended."""
    folder = token_folder()
    _check_private(folder)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        for path in folder.iterdir():
            with contextlib.suppress(OSError), path.open() as file:
                if not _is_locked(file):
                    path.unlink()
        yield
    finally:
        os.close(descriptor)


def _check_private(folder: Path) -> None:
    """Refuses a folder that another user may have made, or can read."""
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError("it is not a folder of this user's with mode 700")


def _is_locked(file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False

"""Confines a command with bubblewrap, so that it reaches only the paths and the port that it is given."""

import contextlib
import fcntl
import os
import re
import socket
import stat
import sys
import threading
from collections.abc import Collection, Iterator
from pathlib import Path

from rollout_service.usercode.lifeline import FIRST_FREE_DESCRIPTOR
from rollout_service.usercode.variables import looks_secret

PROGRAM = "bwrap"
# These paths are the same in every episode, so a harness's system prompt, which names them, can be shared as a prefix.
WORKSPACE = "/episode/workspace"
HOME = "/episode/home"
_CONFINED = (
    *("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--hostname", "localhost", "--cap-drop", "ALL", "--die-with-parent"),
    "--new-session",  # or `kill 0` would reach processes outside
    *("--proc", "/proc", "--dev", "/dev"),
)
_SETTINGS = ("environment", "*_environment", "profile.d/*", "pip.conf", "npmrc", "gitconfig")
_TMP = Path("/tmp")
_LISTEN = """
import _signal, _socket, os, sys
link = _socket.socket(fileno=int(sys.argv[1]))
listener = _socket.socket()
listener.bind(("127.0.0.1", int(sys.argv[2])))
listener.listen(128)
link.sendmsg([b"l"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.fileno().to_bytes(4, sys.byteorder))])
link.close()
for ignored_by_python in (_signal.SIGPIPE, _signal.SIGXFSZ):
    _signal.signal(ignored_by_python, _signal.SIG_DFL)
os.execvp(sys.argv[3], sys.argv[3:])
"""
_CHUNK_BYTES = 2**16


def arguments(folder: Path, mounts: list[str], *, network: bool) -> list[str]:
    """Returns bubblewrap's flags for a command of the episode that has this folder."""
    own = {"workspace": WORKSPACE, "home": HOME, "tmp": str(_TMP)}
    writable = [word for name, inside in own.items() for word in ("--bind", str(folder / name), inside)]
    offline = [] if network else ["--unshare-net"]
    return [*_CONFINED, *offline, *writable, *mounts, "--remount-ro", "/", "--chdir", WORKSPACE]


def mounts_of(shown: Collection[Path], private: Collection[Path]) -> list[str]:
    """Returns the flags that show these paths read-only, and hide the private ones among them."""
    paths = _outermost({*shown, *(path.resolve() for path in shown)})
    # A command can write to /tmp, and so could turn a later command's mount points there into links.
    in_tmp = sorted({str(Path(*path.parts[:3])) for path in paths if _TMP in path.parent.parents})
    words = [word for top in in_tmp for word in ("--tmpfs", top)]
    private = [*private, *_closed_to_others(Path("/etc")), *_settings_with_secrets()]
    covered = _outermost({path.resolve() for path in private if path.exists()})
    for path in paths:
        real = path.resolve()
        if any(real.is_relative_to(each) for each in covered if not each.is_dir()):
            continue
        if path.is_symlink() and path.parent != _TMP:
            words += ["--symlink", str(real), str(path)]
            continue
        words += ["--ro-bind", str(path), str(path)]
        for each in covered:
            if each.is_relative_to(real):
                inside = str(path / each.relative_to(real))
                words += (
                    ["--tmpfs", inside, "--remount-ro", inside] if each.is_dir() else ["--ro-bind", os.devnull, inside]
                )
    return words + [word for top in in_tmp for word in ("--remount-ro", top)]


def _outermost(paths: set[Path]) -> list[Path]:
    return sorted(path for path in paths if paths.isdisjoint(path.parents))


def _settings_with_secrets() -> Iterator[Path]:
    """Yields the public settings files in /etc that seem to hold a secret."""
    for file in (file for pattern in _SETTINGS for file in Path("/etc").glob(pattern)):
        with contextlib.suppress(OSError):
            settings = re.findall(r"^[^#\n]*?(\w+)\s*=\s*(\S+)", file.read_text(errors="replace"), re.MULTILINE)
            if any(looks_secret(name, value) for name, value in settings):
                yield file


def _closed_to_others(folder: Path) -> Iterator[Path]:
    """Yields the files that the service's user may read and others may not, such as /etc/shadow for root."""
    for entry in os.scandir(folder):
        mode = entry.stat(follow_symlinks=False).st_mode
        if not os.access(entry.path, os.R_OK):
            continue
        if not mode & stat.S_IROTH:
            yield Path(entry.path)
        elif stat.S_ISDIR(mode):
            yield from _closed_to_others(Path(entry.path))


@contextlib.contextmanager
def relayed(port: int) -> Iterator[tuple[list[str], int]]:
    """Lets a command that has no network reach this port of the machine's loopback, until the block ends.

    Yields the words to put before the command, and a descriptor that it must inherit. The words listen on the port
    inside the sandbox, pass the listener out through that descriptor, and then become the command.
    """
    ours, theirs = socket.socketpair()
    listeners: list[socket.socket] = []
    threading.Thread(target=_serve, args=[ours, listeners, port], daemon=True).start()
    with theirs:
        link = fcntl.fcntl(theirs, fcntl.F_DUPFD_CLOEXEC, FIRST_FREE_DESCRIPTOR)
    try:
        yield [sys.executable, "-I", "-S", "-c", _LISTEN, str(link), str(port)], link
    finally:
        os.close(link)
        for listener in listeners:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # which ends the wait in `accept`


def _serve(link: socket.socket, listeners: list[socket.socket], port: int) -> None:
    with link:
        descriptors = socket.recv_fds(link, 1, 1)[1]
    for descriptor in descriptors:  # there is none if the sandbox did not start
        with socket.socket(fileno=descriptor) as listener, contextlib.suppress(OSError):
            listeners.append(listener)
            while True:
                threading.Thread(target=_join, args=[listener.accept()[0], port], daemon=True).start()


def _join(inside: socket.socket, port: int) -> None:
    with inside, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as outside:
        replies = threading.Thread(target=_copy, args=[outside, inside], daemon=True)
        replies.start()
        _copy(inside, outside)
        replies.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(_CHUNK_BYTES):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)

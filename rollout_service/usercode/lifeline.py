"""Ties a child process, and all that it starts, to this process: they end when it does, even by SIGKILL.

The child gets a process group of its own and one end of a socket, its lifeline. Only this process holds the other end,
so the lifeline closes when this process hangs up or dies. A watcher in the child's group then kills the group.

The watcher of a command is a shell, which starts in a millisecond. Users' Python code is forked from its watcher, the
keeper, which also finds the daemons that have left the group, and reports through the lifeline how the code ended.
"""

import contextlib
import ctypes
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from msgspec import Struct

from rollout_service import wire
from rollout_service.disk import memory_file

# The watcher keeps the lifeline as descriptor 3 and ignores SIGTERM. The command takes over the first shell's pid.
_WATCHER = 'exec 3<&0 <"$1"; shift; (trap "" TERM; read _ <&3; kill -9 0) >/dev/null 2>&1 & exec "$@" 3<&-'
# A shell stays between us and a keeper, because Ray kills an actor's own children when it ends the actor.
_ABOVE_KEEPER = '"$@"; exit'
# The cleaner lets the killed processes end before it removes their folder.
_CLEANER = 'read _; folder=$1; shift; kill -9 "$@" 2>/dev/null; sleep 2; chmod -R u+rwX "$folder"; rm -rf "$folder"'
FIRST_FREE_DESCRIPTOR = 10  # for `pass_fds`, since the shell uses lower ones itself
REAP_SECONDS = 1  # bounded, since `kill` blocks its caller
SWEEP_SECONDS = 0.1  # between a keeper's searches for processes that are left
OUTPUT_BYTES = 2**16  # a keeper keeps this much of the end of the code's output
_SET_PARENT_DEATH_SIGNAL = 1  # Linux's prctl options
_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


class Ending(Struct):
    """A keeper's one message, which says how its code ended."""

    code: int  # as `subprocess` gives it
    result: bytes  # what the code wrote to the file that `fork_under_keeper` returned
    output: bytes


class Supervised(subprocess.Popen[bytes]):
    """A shell script in a process group of its own, whose standard input is its lifeline."""

    def __init__(self, script: str, arguments: Sequence[str | Path], **options: Any) -> None:
        self.has_keeper = script == _ABOVE_KEEPER
        name = "rollout-service-keeper" if self.has_keeper else "rollout-service-lifeline"  # as `ps` shows it
        self.lifeline, theirs = socket.socketpair()
        with theirs:
            theirs.setblocking(True)  # after `socket.setdefaulttimeout`, the shell's read would fail at once
            super().__init__(
                ["/bin/sh", "-c", script, name, *arguments], stdin=theirs.fileno(), start_new_session=True, **options
            )


def spawn(
    command: Sequence[str],
    env: Mapping[str, str] | None = None,
    stdout: int | None = None,
    stderr: int | None = None,
    *,
    stdin: str | Path = os.devnull,
    **options: Any,
) -> Supervised:
    """Starts a command whose process group ends with this process, or with `kill`. `options` are those of `Popen`."""
    return Supervised(_WATCHER, [stdin, *command], env=env, stdout=stdout, stderr=stderr, **options)


def spawn_kept(command: Sequence[str], **options: Any) -> Supervised:
    """Starts a Python program that calls `fork_under_keeper` with its standard input."""
    return Supervised(_ABOVE_KEEPER, command, **options)


def clean_up_after_us(pids: Sequence[int], folder: str) -> Supervised:
    """Starts a watcher that kills these processes and removes the folder if this process dies. `kill` calls it off."""
    return Supervised(_CLEANER, [folder, *map(str, pids)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def kill(process: Supervised) -> int | None:
    """Ends a child and all that it started. Returns its return code, or None if that takes long. It may be repeated."""
    report = b""
    if process.lifeline.fileno() >= 0:  # until it is closed, the watcher keeps the group's id from being reused
        with process.lifeline as lifeline:
            try:
                report = _hang_up(lifeline) if process.has_keeper else b""
            except TimeoutError:
                return None  # the keeper goes on by itself
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        status = process.wait(REAP_SECONDS)
        if process.has_keeper and status > 128:  # the keeper was killed, and the shell added 128 to the signal
            process.returncode = 128 - status
    return wire.decode(report, Ending).code if report else process.returncode


def how_it_ended(code: int | None) -> str:
    """Returns a return code in words, to follow the name of the process."""
    if code is not None and code < 0:
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"


def fork_under_keeper(
    lifeline: socket.socket, *, adopts: bool = True, grace_seconds: float = 0, keeps_output: bool = False
) -> IO[bytes]:
    """Forks, and returns only in the child, with a file for its result. The parent stays behind as the keeper.

    When the child or the lifeline ends, the keeper kills all that the child started, sends an `Ending`, and kills its
    own process group. A child that still runs first gets SIGTERM, and `grace_seconds` to clean up. Without `adopts`,
    processes that have left the group live on.
    """
    if adopts:  # daemons then become the keeper's children, and can be found
        _set_option(_SET_CHILD_SUBREAPER, 1)
    keeper = _Keeper(lifeline)
    result = memory_file()
    output, childs_output = os.pipe()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if child := os.fork():
        try:
            code = keeper.watch(child, output, grace_seconds)
            result.seek(0)
            lifeline.sendall(wire.encode(Ending(code, result.read(), bytes(keeper.output))))
        finally:
            os.killpg(0, signal.SIGKILL)
    _set_option(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    for stream in (1, 2) if keeps_output else ():
        os.dup2(childs_output, stream)
    for descriptor in (lifeline.detach(), output, childs_output):
        os.close(descriptor)
    return result


class _Keeper:
    """The watcher above users' code. It has no threads and no event loop, since there may be hundreds of keepers."""

    def __init__(self, lifeline: socket.socket) -> None:
        import psutil  # only here, since a trainer that installs the client alone lacks it

        self._psutil = psutil
        self._lifeline = lifeline.fileno()
        self._selector = selectors.PollSelector()
        self._code: int | None = None
        self.output = bytearray()

    def watch(self, child: int, output: int, grace_seconds: float) -> int:
        """Waits for the child or the lifeline to end. Returns the child's return code once nothing of it is left."""
        self._child = child
        self._output = output
        signals, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for descriptor in (self._lifeline, output, signals):
            self._selector.register(descriptor, selectors.EVENT_READ)
        while self._child_runs() and self._lifeline in self._selector.get_map():
            self._wait(None)
        if grace_seconds:
            os.killpg(0, signal.SIGTERM)
            deadline = time.monotonic() + grace_seconds
            while self._child_runs() and time.monotonic() < deadline:
                self._wait(deadline - time.monotonic())
        while self._child_runs():
            os.kill(child, signal.SIGKILL)
            self._wait(SWEEP_SECONDS)
        while self._reap():
            for descendant in self._psutil.Process().children(recursive=True):
                with contextlib.suppress(self._psutil.Error):
                    descendant.kill()
            self._wait(SWEEP_SECONDS)
        self._wait(0)  # for the last output
        assert self._code is not None
        return self._code

    def _wait(self, seconds: float | None) -> None:
        """Sleeps until a child ends, the code prints or the lifeline closes."""
        for key, _ in self._selector.select(seconds):
            if key.fd == self._lifeline:
                self._selector.unregister(key.fd)
            elif (data := os.read(key.fd, OUTPUT_BYTES)) and key.fd == self._output:
                self.output += data
                del self.output[:-OUTPUT_BYTES]

    def _child_runs(self) -> bool:
        return self._reap() and self._code is None

    def _reap(self) -> bool:
        """Collects the children that have ended, and returns whether any is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._child:
                    self._code = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True


def _hang_up(lifeline: socket.socket) -> bytes:
    """Tells a keeper to end its code. Returns its encoded `Ending`, or nothing if the keeper itself was killed."""
    lifeline.settimeout(REAP_SECONDS)
    with contextlib.suppress(OSError):
        lifeline.shutdown(socket.SHUT_WR)
    return lifeline.recv(OUTPUT_BYTES)


def _set_option(option: int, value: int) -> None:
    if _prctl:
        _prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))

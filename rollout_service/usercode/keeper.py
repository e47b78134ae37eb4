"""A process that stands above users' code, and ends all that the code started, even in a session of its own.

It has no threads and no event loop, since there may be hundreds of it.
"""

import contextlib
import ctypes
import os
import selectors
import signal
import socket
import sys
import time
from collections.abc import Callable

import psutil

SWEEP_SECONDS = 0.1  # between two searches for what is left
_SET_PARENT_DEATH_SIGNAL = 1  # Linux's prctl options
_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


class Keeper:
    """Make it in a process group that has nothing else to lose. `link` is hung up on to end the code."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._code: int | None = None
        self._selector = selectors.PollSelector()
        self._selector.register(link.fileno(), selectors.EVENT_READ)

    def fork(self, *, adopts: bool = True) -> bool:
        """True in the child, which is to run the code. Without `adopts`, what has left the group lives on."""
        if adopts:  # so that daemons become its children, and can be found
            _set_option(_SET_CHILD_SUBREAPER, 1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._child = os.fork()
        if not self._child:
            _set_option(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
            os.close(self._link.detach())
            return True
        signals, wake = os.pipe()
        os.set_blocking(wake, False)
        self.on_readable(signals, lambda: os.read(signals, 2**16))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        return False

    def on_readable(self, descriptor: int, read: Callable[[], object]) -> None:
        """Has `read` called while it watches."""
        self._selector.register(descriptor, selectors.EVENT_READ, read)

    def watch(self, grace_seconds: float = 0) -> int:
        """Until the child ends or the link does. Gives the child's return code, once nothing of it is left.

        With `grace_seconds`, a child that still runs has that long to clean up after SIGTERM.
        """
        while self._child_runs() and self._wait(None):
            pass
        if grace_seconds:
            os.killpg(0, signal.SIGTERM)
            deadline = time.monotonic() + grace_seconds
            while self._child_runs() and time.monotonic() < deadline:
                self._wait(deadline - time.monotonic())
        while self._child_runs():
            os.kill(self._child, signal.SIGKILL)
            self._wait(SWEEP_SECONDS)
        while self._has_children():
            for descendant in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
            self._wait(SWEEP_SECONDS)
        assert self._code is not None
        return self._code

    def _wait(self, seconds: float | None) -> bool:
        """Until a child ends, or there is something to read. False if the link has just been hung up on."""
        linked = True
        for key, _ in self._selector.select(seconds):
            if key.fd == self._link.fileno():
                self._selector.unregister(key.fd)
                linked = False
            else:
                key.data()
        return linked

    def _child_runs(self) -> bool:
        return self._has_children() and self._code is None

    def _has_children(self) -> bool:
        """It reaps those that have ended."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._child:
                    self._code = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True


def _set_option(option: int, value: int) -> None:
    if _prctl:
        _prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))

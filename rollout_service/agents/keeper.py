"""The process that stands between a worker and one episode's agent.

It keeps the end of the agent's output, and ends all that the agent started: when the agent exits, when the worker
hangs up, and when the worker dies. It has no threads and no event loop, since there may be hundreds of it.
"""

import contextlib
import ctypes
import os
import selectors
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NoReturn

import psutil
from msgspec import Struct

from rollout_service import wire

LOG_BYTES = 2**16  # of one episode's output: the last
STOP_SECONDS = 2  # between SIGTERM and SIGKILL
TICKET_BYTES = 16
_SET_CHILD_SUBREAPER = 36  # Linux's prctl option
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


class Ending(Struct):
    """The keeper's only message."""

    code: int  # as `subprocess` gives it
    result: bytes  # what `run` returned, if it did
    log: bytes


def keep(port: int, ticket: bytes, run: Callable[[], bytes]) -> NoReturn:
    """Call it in a process of its own. It waits for the worker's word, and calls `run` in a further one."""
    try:
        os.setsid()
        with socket.create_connection(("127.0.0.1", port)) as link:
            link.sendall(ticket)
            if link.recv(1):
                link.sendall(wire.encode(_Keeper(link).watch(run)))
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)


class _Keeper:
    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._log = b""
        self._code: int | None = None
        self._output, self._agents_output = os.pipe()
        self._signals, self._wake = os.pipe()
        self._selector = selectors.PollSelector()
        for descriptor in (link.fileno(), self._output, self._signals):
            self._selector.register(descriptor, selectors.EVENT_READ)
        os.set_blocking(self._output, False)
        os.set_blocking(self._wake, False)

    def watch(self, run: Callable[[], bytes]) -> Ending:
        if _prctl:  # so that daemons become its children, and can be found
            _prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        with tempfile.TemporaryFile() as result:
            self._agent = os.fork()
            if not self._agent:
                self._be_the_agent(run, result.fileno())
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            signal.signal(signal.SIGCHLD, lambda *_: None)
            signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
            while self._has_children() and self._code is None and self._wait(None):
                pass
            self._end_the_rest()
            self._read_output()
            result.seek(0)
            assert self._code is not None
            return Ending(self._code, result.read(), self._log)

    def _be_the_agent(self, run: Callable[[], bytes], result: int) -> NoReturn:
        try:
            os.close(self._link.detach())
            os.dup2(self._agents_output, 1)
            os.dup2(self._agents_output, 2)
            pid = os.getpid()
            returned = run()
            if os.getpid() == pid:  # and not in a fork of the agent's own
                with open(result, "wb") as file:
                    file.write(returned)
            sys.stdout.flush()
            os._exit(0)
        finally:
            os._exit(1)

    def _wait(self, seconds: float | None) -> bool:
        """Until a child ends or writes. False once the worker has hung up."""
        ready = {key.fd for key, _ in self._selector.select(seconds)}
        if self._output in ready:
            self._read_output()
        if self._signals in ready:
            os.read(self._signals, LOG_BYTES)
        if self._link.fileno() in ready:
            self._selector.unregister(self._link.fileno())
            return False
        return True

    def _read_output(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._log = (self._log + os.read(self._output, LOG_BYTES))[-LOG_BYTES:]

    def _has_children(self) -> bool:
        """It reaps those that have ended."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._agent:
                    self._code = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def _end_the_rest(self) -> None:
        """An agent that still runs has a moment to clean up, such as to remove a container."""
        os.killpg(0, signal.SIGTERM)
        deadline = time.monotonic() + STOP_SECONDS
        while self._has_children() and self._code is None and time.monotonic() < deadline:
            self._wait(deadline - time.monotonic())
        while self._has_children():
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
            self._wait(0.1)

"""Guards around users' code in a pool's process: they stop its forks, and record which call is running.

A fork that users' code makes must not run on into our code, with which it shares sockets and an event loop.

The mark is two numbers in memory that the process shares with the pool, so that a crash or a hang can be blamed on one
of an async job's calls. The first is the running call. The second is the call that last began work in a thread, while
that work lasts.
"""

import asyncio
import contextlib
import contextvars
import mmap
import os
import socket
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar

from rollout_service.disk import memory_file

T = TypeVar("T")
_NO_CALL = 0  # a process's first call only loads its job
_BYTES = 16
present_call = contextvars.ContextVar("present_call", default=_NO_CALL)


class ForkGuard:
    """A block that a fork cannot leave: the fork exits there, as if that were the end of its program."""

    def __enter__(self) -> None:
        self._pid = os.getpid()

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if os.getpid() != self._pid:
            _exit(error)


def _exit(error: BaseException | None) -> NoReturn:
    """Exits with the code that Python would give for this error, without running the parent's exit handlers."""
    code = 1
    with contextlib.suppress(Exception):  # the fork may have closed its output
        if error is None:
            code = 0
        elif not isinstance(error, SystemExit):
            traceback.print_exception(error)
        elif isinstance(error.code, int | None):
            code = (error.code or 0) % 256
        else:
            print(error.code, file=sys.stderr)
        sys.stdout.flush()
    os._exit(code)


def share_mark(link: socket.socket) -> memoryview:
    """Makes the shared mark, sends it over the link to a new process, and returns the pool's view of it."""
    with memory_file() as file:
        file.truncate(_BYTES)
        socket.send_fds(link, [b"m"], [file.fileno()])
        return memoryview(mmap.mmap(file.fileno(), _BYTES)).cast("Q")


def receive_mark(link: socket.socket) -> memoryview:
    """Receives the shared mark from the pool, and returns the process's view of it."""
    [descriptor] = socket.recv_fds(link, 1, 1)[1]
    with open(descriptor, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), _BYTES)).cast("Q")


class MarkingLoop(asyncio.SelectorEventLoop):
    """An event loop that sets the mark and guards against forks, in each step of a task and in its threads."""

    def __init__(self, mark: memoryview) -> None:
        super().__init__()
        self._mark = mark

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: contextvars.Context | None = None
    ) -> asyncio.Handle:
        return super().call_soon(self._marked, callback, args, context=context)

    def run_in_executor(  # type: ignore[override]
        self, executor: Executor | None, func: Callable[..., T], *args: Any
    ) -> asyncio.Future[T]:
        number = present_call.get()

        def marked() -> T:
            self._mark[1] = number
            try:
                with ForkGuard():
                    return func(*args)
            finally:
                if self._mark[1] == number:
                    self._mark[1] = _NO_CALL

        if executor and not isinstance(executor, ThreadPoolExecutor):
            return super().run_in_executor(executor, func, *args)
        return super().run_in_executor(executor, marked)

    def _marked(self, callback: Callable[..., object], args: tuple[Any, ...]) -> None:
        self._mark[0] = present_call.get()
        try:
            with ForkGuard():
                callback(*args)
        finally:
            self._mark[0] = _NO_CALL

"""A fork that users' code makes must not run on into ours, with which it shares sockets and an event loop."""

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
    """A fork that is made in this block exits where it leaves the block, as if that were the end of its program."""

    def __enter__(self) -> None:
        self._pid = os.getpid()

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if os.getpid() != self._pid:
            _exit(error)


def _exit(error: BaseException | None) -> NoReturn:
    """With the code that Python would give, and without the parent's exit handlers."""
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
    """The pool's side. Its items are the two numbers."""
    with memory_file() as file:
        file.truncate(_BYTES)
        socket.send_fds(link, [b"m"], [file.fileno()])
        return memoryview(mmap.mmap(file.fileno(), _BYTES)).cast("Q")


def receive_mark(link: socket.socket) -> memoryview:
    """The process's side."""
    [descriptor] = socket.recv_fds(link, 1, 1)[1]
    with open(descriptor, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), _BYTES)).cast("Q")


class MarkingLoop(asyncio.SelectorEventLoop):
    """Sets the mark around each step of a task, and around work in a thread. No fork gets past either."""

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

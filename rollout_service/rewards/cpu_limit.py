"""A limit on the CPU time for scoring one answer. Unlike a timeout, it is the same on a busy machine."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_REPEAT_SECONDS = 0.1  # the limited code may catch the interruption, and go on


class OutOfCpuTime(BaseException):
    """Interrupts the limited code. It is no `Exception`, since most libraries catch those."""


@contextlib.contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """Raises `OutOfCpuTime` if the block uses more CPU time than `seconds`, even if the block catches it.

    The limit relies on a signal, so there is none outside the main thread.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    expired = False

    def interrupt(*_: object) -> None:
        nonlocal expired
        expired = True
        raise OutOfCpuTime

    previous = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, seconds, _REPEAT_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    if expired:
        raise OutOfCpuTime

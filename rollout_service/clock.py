"""A clock that stands still while this process is not running, and timeouts measured by it.

A job that is suspended, or a machine that swaps, must not find every deadline passed when it goes on. A thread reads
the system's clock several times a second, and a longer gap between two readings counts as `LONGEST_GAP_SECONDS`.
"""

import asyncio
import contextlib
import functools
import os
import threading
import time
from collections.abc import AsyncIterator, Callable

LOOK_SECONDS = 0.25
LONGEST_GAP_SECONDS = 0.75


class _Heartbeat:
    def __init__(self) -> None:
        began = time.monotonic()
        # The system's time at the last reading, and our own time then. They are one value, so no lock is needed.
        self._last = (began, began)
        threading.Thread(target=self._beat, name="clock", daemon=True).start()

    def look(self) -> tuple[float, float]:
        looked_at, own_time = self._last
        real_time = time.monotonic()
        return real_time, own_time + min(real_time - looked_at, LONGEST_GAP_SECONDS)

    def _beat(self) -> None:
        while True:
            time.sleep(LOOK_SECONDS)
            self._last = self.look()


_heartbeat = functools.cache(_Heartbeat)
os.register_at_fork(after_in_child=_heartbeat.cache_clear)  # the thread does not come along


def now() -> float:
    """Returns monotonic seconds, without the time that the process was suspended. Each process has its own scale."""
    _, own_time = _heartbeat().look()
    return own_time


class Timer:
    """Calls `callback` after a delay, like `loop.call_later`, but does not count time spent suspended."""

    def __init__(self, seconds: float, callback: Callable[[], object]) -> None:
        self._deadline = now() + seconds
        self._callback = callback
        self._handle = asyncio.get_running_loop().call_later(seconds, self._look)

    @property
    def seconds_left(self) -> float:
        return self._deadline - now()

    def cancel(self) -> None:
        self._handle.cancel()

    def _look(self) -> None:
        """Calls the callback, or waits again if the loop's timer fired early because the process was suspended."""
        if self.seconds_left > 0:
            self._handle = asyncio.get_running_loop().call_later(self.seconds_left, self._look)
        else:
            self._callback()


@contextlib.asynccontextmanager
async def timeout(seconds: float) -> AsyncIterator[asyncio.Timeout]:
    """Limits a block's time, like `asyncio.timeout`, but does not count time spent suspended."""
    async with asyncio.timeout(None) as limit:
        timer = Timer(seconds, lambda: limit.reschedule(0))
        try:
            yield limit
        finally:
            timer.cancel()

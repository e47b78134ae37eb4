"""Time that stands still while this process does not run, and deadlines in that time.

A job that is suspended, or a machine that swaps, must not find every deadline passed when it goes on. A thread looks
at the clock several times a second, and a longer gap between two looks counts as `LONGEST_GAP_SECONDS`.
"""

import asyncio
import contextlib
import functools
import os
import threading
import time
from collections.abc import AsyncIterator

LOOK_SECONDS = 0.25
LONGEST_GAP_SECONDS = 0.75


class _Heartbeat:
    def __init__(self) -> None:
        began = time.monotonic()
        self._last = (began, began)  # the time of the last look, and our own time then. One value, so it needs no lock
        threading.Thread(target=self._beat, name="awake", daemon=True).start()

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
    """As `time.monotonic`, but it cannot be compared between processes."""
    _, own_time = _heartbeat().look()
    return own_time


@contextlib.asynccontextmanager
async def timeout(seconds: float) -> AsyncIterator[asyncio.Timeout]:
    """As `asyncio.timeout`."""
    loop = asyncio.get_running_loop()
    deadline = now() + seconds
    timer: asyncio.TimerHandle

    def look() -> None:
        nonlocal timer
        if now() < deadline:
            timer = loop.call_later(deadline - now(), look)
        else:
            limit.reschedule(0)

    async with asyncio.timeout(None) as limit:
        timer = loop.call_later(seconds, look)
        try:
            yield limit
        finally:
            timer.cancel()

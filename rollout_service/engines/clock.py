"""Time that stands still while generation is halted, and deadlines in that time."""

import asyncio
import time
from collections.abc import Callable


class Clock:
    def __init__(self) -> None:
        self._ran, self._running_since = 0.0, time.monotonic()
        self.halted = False

    def now(self) -> float:
        return self._ran + (0 if self.halted else time.monotonic() - self._running_since)

    def halt(self, halted: bool) -> None:
        self._ran, self._running_since, self.halted = self.now(), time.monotonic(), halted


class Deadline:
    """As `asyncio.timeout`. If there is a `nudge`, it is called when the time is up, and `grace` more is given."""

    def __init__(self, clock: Clock, seconds: float, nudge: Callable[[], None] | None = None, grace: float = 0) -> None:
        self._clock, self._seconds, self._nudge, self._grace = clock, seconds, nudge, grace
        self._timeout = asyncio.timeout(None)

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        self._due = self._clock.now() + self._seconds
        self._timer = asyncio.get_running_loop().call_later(self._seconds, self._look)

    async def __aexit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(kind, error, None)

    def _look(self) -> None:
        if self._clock.now() >= self._due:
            if not self._nudge:
                self._timeout.reschedule(0)
                return
            self._nudge()
            self._nudge, self._due = None, self._clock.now() + self._grace
        self._timer = asyncio.get_running_loop().call_later(max(self._due - self._clock.now(), 0.05), self._look)

"""Time that stands still while generation is halted, and deadlines in that time."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from rollout_service import clock

LOOK_SECONDS = 0.25


class Clock:
    """Seconds of generation. A pause or a weight update counts against no request."""

    def __init__(self) -> None:
        self._ran = 0.0
        self._running_since = clock.now()
        self.halted = False

    def now(self) -> float:
        if self.halted:
            return self._ran
        return self._ran + clock.now() - self._running_since

    def halt(self, halted: bool) -> None:
        self._ran = self.now()
        self._running_since = clock.now()
        self.halted = halted

    @contextlib.asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[None]:
        """As `asyncio.timeout`. It counts its own looks, so a stall of this process is not blamed on the engine."""

        async def count() -> None:
            left = seconds
            while left > 0:
                await asyncio.sleep(LOOK_SECONDS)
                if not self.halted:
                    left -= LOOK_SECONDS
            limit.reschedule(0)

        async with asyncio.timeout(None) as limit:
            counting = asyncio.create_task(count())
            try:
                yield
            finally:
                counting.cancel()

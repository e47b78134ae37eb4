"""A worker's news. It is sent in bundles, since a Ray call costs more than a sample."""

import asyncio
import contextlib

from msgspec import Raw, Struct

from rollout_service.core.messages import SampleEvent


class Payload(Struct, array_like=True):
    group_id: int
    request: int
    sample: Raw


class Outbox:
    def __init__(self) -> None:
        self._events: list[SampleEvent] = []
        self.payloads: list[Payload] = []
        self._has_news = asyncio.Event()
        self._urgent = asyncio.Event()
        self._taken_at = 0.0

    def add(self, event: SampleEvent) -> None:
        self._events.append(event)
        self._has_news.set()

    def wake(self) -> None:
        self._has_news.set()

    def hurry(self) -> None:
        self._has_news.set()
        self._urgent.set()

    async def take(self, seconds: float, gather_seconds: float) -> tuple[list[SampleEvent], list[Payload]]:
        """Waits `seconds` for any news, and then for more until `gather_seconds` after the last take."""
        clock = asyncio.get_running_loop().time
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds) as limit:
                await self._has_news.wait()
                limit.reschedule(self._taken_at + gather_seconds)
                await self._urgent.wait()
        news = (self._events, self.payloads)
        self._events = []
        self.payloads = []
        self._taken_at = clock()
        self._has_news.clear()
        self._urgent.clear()
        return news

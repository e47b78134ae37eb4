"""Collects a worker's events and samples into bundles, since a Ray call costs more than a sample."""

import asyncio
import contextlib
from dataclasses import dataclass, field

from rollout_service.core.messages import SampleEvent
from rollout_service.episodes.messages import Payload


@dataclass(slots=True)
class Bundle:
    """What a worker has to report since its last poll."""

    events: list[SampleEvent] = field(default_factory=list)  # for the assembler
    payloads: list[Payload] = field(default_factory=list)  # for the queue, which must have them first


class Outbox:
    def __init__(self) -> None:
        self._bundle = Bundle()
        self._due = asyncio.Event()
        self._urgent = asyncio.Event()
        self._taken_at = 0.0

    def add(self, event: SampleEvent) -> None:
        self._bundle.events.append(event)
        self._due.set()

    def add_payload(self, payload: Payload) -> None:
        """Adds an encoded sample, which goes out with the next event."""
        self._bundle.payloads.append(payload)

    def wake(self) -> None:
        """Makes the bundle go out as if an event had come."""
        self._due.set()

    def hurry(self) -> None:
        """Makes the bundle go out at once, without waiting for more events."""
        self._due.set()
        self._urgent.set()

    async def take(self, seconds: float, gather_seconds: float) -> Bundle:
        """Returns the next bundle. It waits `seconds` for an event, then until `gather_seconds` after the last take."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds) as limit:
                await self._due.wait()
                limit.reschedule(self._taken_at + gather_seconds)
                await self._urgent.wait()
        bundle = self._bundle
        self._bundle = Bundle()
        self._taken_at = asyncio.get_running_loop().time()
        self._due.clear()
        self._urgent.clear()
        return bundle

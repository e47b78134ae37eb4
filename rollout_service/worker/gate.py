"""Carries a worker's `Scheduler`: a turn waits here until it may use the engine."""

import asyncio

from rollout_service.core.messages import EngineLoad, Gauges
from rollout_service.engines.engine import Engine
from rollout_service.engines.responses import Interrupted
from rollout_service.worker.scheduler import Due, Scheduler

MORE_PLACES = 1.25  # times those last reported: worth a report of its own


class Gate:
    def __init__(self, engine: Engine, slots: int, memory: int | None) -> None:
        self._clock = engine.clock
        self._progress = engine.progress
        self._memory = memory
        self._scheduler = Scheduler(slots, memory, engine.config.max_new_tokens)
        self._waiting: dict[Due, asyncio.Future[None]] = {}
        self._used_tokens = 0
        self._gauged_at = self._clock.now()
        self._gauged_places = 0

    async def enter(self, due: Due, context: int) -> None:
        """Returns once the turn, with so many tokens of context, may begin."""
        self._waiting[due] = opened = asyncio.get_running_loop().create_future()
        self._scheduler.ask(due, context, self._clock.now())
        self._open()
        await opened

    def turn_ended(self, due: Due, made: int) -> None:
        self._scheduler.turn_ended(due, made, self._clock.now())
        self._open()

    def leave(self, due: Due, finished: bool = False) -> None:
        """A turn that is still waiting raises `Interrupted`."""
        opened = self._waiting.pop(due, None)
        if opened and not opened.done():
            opened.set_exception(Interrupted())
        self._scheduler.leave(due, finished)
        self._open()

    def is_waiting(self, due: Due) -> bool:
        return due in self._waiting

    def read(self, reading: EngineLoad) -> float:
        """Returns the seconds until it needs the next."""
        self._used_tokens = reading.used_tokens
        self._scheduler.read(reading, self._progress.speed, self._clock.now())
        self._open()
        return self._scheduler.seconds_between_readings()

    def gauges_are_due(self, seconds: float) -> bool:
        """Whether the last gauges are older than this, or promised far fewer places than there are."""
        now = self._clock.now()
        return now - self._gauged_at > seconds or self._scheduler.places(now) > MORE_PLACES * self._gauged_places

    def gauges(self) -> Gauges:
        """How the engine is doing, for the assembler."""
        progressed = self._progress.made_tokens_at > self._gauged_at
        self._gauged_at = self._clock.now()
        self._gauged_places = self._scheduler.places(self._gauged_at)
        used = self._used_tokens if self._progress else 0  # an idle engine is not read
        return Gauges(
            places=self._gauged_places,
            speed=self._progress.speed,
            memory_use=used / self._memory if self._memory else None,
            progressed=progressed,
        )

    def _open(self) -> None:
        for due in self._scheduler.start(self._clock.now()):
            opened = self._waiting.pop(due)
            if not opened.done():  # or its task was cancelled, and is about to leave
                opened.set_result(None)

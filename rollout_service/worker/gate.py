"""The gate in front of a worker's engine, at which each turn waits until the `Scheduler` lets it begin."""

import asyncio
import itertools

from rollout_service.core.messages import EngineLoad, Gauges
from rollout_service.engines.engine import Engine
from rollout_service.engines.errors import Refusal
from rollout_service.engines.responses import Interrupted, Request, Response
from rollout_service.worker.scheduler import Priority, Scheduler

MORE_ROOM = 1.25  # room that has grown by this factor since the last report is worth a report of its own
# Before each further try. An engine that has run out of memory may do better once other samples have ended.
REFUSAL_WAIT_SECONDS = (0.2, 0.8)


class Gate:
    def __init__(self, engine: Engine, slots: int, memory: int | None) -> None:
        self._engine = engine
        self._guests = itertools.count(-1, -1)  # in place of attempts: they come before the same group's own
        self._clock = engine.clock
        self._progress = engine.progress
        self._memory = memory
        self._scheduler = Scheduler(slots, memory, engine.config.max_new_tokens)
        self._waiting: dict[Priority, asyncio.Future[None]] = {}
        self._used_tokens = 0
        self._gauged_at = self._clock.now()
        self._gauged_room = 0

    async def sample(self, priority: Priority, request: Request) -> Response:
        """Makes one turn on the engine, once the scheduler lets it begin. A refused request is tried twice more."""
        before = request.made
        self._waiting[priority] = opened = asyncio.get_running_loop().create_future()
        self._scheduler.ask(priority, len(request.prompt_ids) + before, self._clock.now())
        self._open()
        await opened
        waits = iter(REFUSAL_WAIT_SECONDS)
        while True:
            try:
                response = await self._engine.sample(request)
                break
            except Refusal:
                if (seconds := next(waits, None)) is None:
                    raise
            await asyncio.sleep(seconds)
        self._scheduler.turn_ended(priority, len(response.ids) - before, self._clock.now())
        self._open()
        return response

    async def sample_as_guest(self, group_id: int, request: Request) -> Response:
        """Makes a turn that is scheduled by itself: one that another worker relays here, or an agent's parallel one."""
        priority = group_id, next(self._guests)
        try:
            return await self.sample(priority, request)
        finally:
            self.leave(priority)

    def interrupt(self, priority: Priority, request: Request) -> None:
        """Makes a turn raise `Interrupted`, whether it is waiting here or running on the engine."""
        if priority in self._waiting:
            self.leave(priority)
        else:
            self._engine.interrupt(request)

    def leave(self, priority: Priority, finished: bool = False) -> None:
        """Removes a sample from the scheduler. Its turn raises `Interrupted` if it is still waiting."""
        opened = self._waiting.pop(priority, None)
        if opened and not opened.done():
            opened.set_exception(Interrupted())
        self._scheduler.leave(priority, finished)
        self._open()

    def read(self, load: EngineLoad) -> float:
        """Passes a load report of the engine to the scheduler, and returns the seconds until the next is needed."""
        self._used_tokens = load.used_tokens
        self._scheduler.read(load, self._progress.speed, self._clock.now())
        self._open()
        return self._scheduler.seconds_between_readings()

    def gauges_are_due(self, seconds: float) -> bool:
        """Whether new gauges are needed: the last are older than this, or showed far less room than there is."""
        now = self._clock.now()
        return now - self._gauged_at > seconds or self._scheduler.room(now) > MORE_ROOM * self._gauged_room

    def gauges(self) -> Gauges:
        """Returns the engine's room, speed and use of memory, for the assembler."""
        progressed = self._progress.made_tokens_at > self._gauged_at
        self._gauged_at = self._clock.now()
        self._gauged_room = self._scheduler.room(self._gauged_at)
        used = self._used_tokens if self._progress else 0  # an idle engine is not read
        return Gauges(
            room=self._gauged_room,
            speed=self._progress.speed,
            memory_use=used / self._memory if self._memory else None,
            progressed=progressed,
        )

    def _open(self) -> None:
        for priority in self._scheduler.start(self._clock.now()):
            opened = self._waiting.pop(priority)
            if not opened.done():  # or its task was cancelled, and is about to leave
                opened.set_result(None)

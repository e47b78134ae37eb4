"""The assembler's side of one worker. Each session ends in one `engine_down`, and is not heard from after it."""

import asyncio
import itertools
import time
import uuid
from collections.abc import Callable, Coroutine
from typing import Any

import ray

from rollout_service import wire
from rollout_service.actors.calls import ActorLost, Tasks, result_of
from rollout_service.core.fleet import EngineInfo
from rollout_service.core.ledger import PauseMode
from rollout_service.core.messages import Abort, SampleEvent, Weights
from rollout_service.core.run import Run
from rollout_service.engines.api import EngineFault, EngineUnusable
from rollout_service.episodes.episode import Order
from rollout_service.errors import describe

SILENCE_SECONDS = 60
# How long a worker gathers news. A Ray call costs as much as several samples, so it is short only if a batch waits.
GATHER_SECONDS, GATHER_SECONDS_IN_A_HURRY = 0.3, 0.05


class WorkerLink:
    def __init__(self, index: int, worker: Any, run: Run, changed: Callable[[], None]) -> None:
        self.index, self._worker, self._run, self._changed = index, worker, run, changed
        self.session = ""
        self._tasks = Tasks(self._lost)
        self._outbox: list[Order | Abort] = []
        self._has_mail = asyncio.Event()

    def connect(self, queue: Any, seconds: float, connected: Callable[[EngineInfo], None]) -> None:
        if self._worker is not None:
            self.session, self._numbers = uuid.uuid4().hex, itertools.count()
            self._tasks.start(self._serve(queue, seconds, connected))

    def send(self, message: Order | Abort) -> None:
        if self.session:
            self._outbox.append(message)
            self._has_mail.set()

    def start(self, operation: Callable[..., Coroutine[Any, Any, None]], *args: object) -> None:
        if self.session:  # or the engine has gone down since the core asked
            self._tasks.start(operation(*args))

    async def load(self, weights: Weights) -> None:
        self.finish(*await self.operate("load", weights))

    async def set_pause(self, mode: PauseMode | None) -> None:
        holds, refusal = await self.operate("set_pause", mode)
        if not refusal:
            self.finish(holds, None)
        elif mode:
            self._run.pause_refused(self.index, refusal, holds, time.monotonic())
            self._changed()
        else:
            self.give_up(f"it cannot resume: {refusal}")

    async def operate(self, operation: str, *args: object) -> tuple[Weights | None, str | None]:
        holds, refusal = await result_of(self._worker.operate.remote(self.session, operation, *args))
        return holds, refusal

    def finish(self, holds: Weights | None, refusal: str | None) -> None:
        if refusal:
            self._run.engine_refused(self.index, refusal, holds, time.monotonic())
        else:
            self._run.fleet.done(self.index, holds, time.monotonic())
        self._changed()

    def close(self) -> None:
        self.session, self._outbox = "", []
        self._tasks.cancel()

    def give_up(self, cause: str) -> None:
        self._worker.give_up.remote(self.session, cause)
        self._lost(ActorLost(cause))

    async def _serve(self, queue: Any, seconds: float, connected: Callable[[EngineInfo], None]) -> None:
        connect = self._worker.connect.options(max_task_retries=-1)  # which waits while Ray restarts the actor
        info = await self._answer(connect.remote(self.session, queue), seconds + SILENCE_SECONDS)
        connected(info)
        self._run.fleet.connected(self.index, info, time.monotonic())
        self._tasks.start(self._deliver())
        while True:
            self._changed()
            await asyncio.sleep(0)  # the core answers the last events, and its orders go with this call
            gather = GATHER_SECONDS_IN_A_HURRY if self._run.awaits_news else GATHER_SECONDS
            events = await self._answer(self._worker.poll.remote(self.session, *self._mail(), gather), SILENCE_SECONDS)
            self._run.report(self.index, wire.decode(events, list[SampleEvent]), time.monotonic())

    async def _answer(self, reference: Any, seconds: float) -> Any:
        try:
            async with asyncio.timeout(seconds):
                return await result_of(reference)
        except TimeoutError:
            ray.kill(self._worker, no_restart=False)
            raise ActorLost(f"its worker actor was silent for {seconds:g} s, or has no node to run on") from None

    async def _deliver(self) -> None:
        while True:
            await self._has_mail.wait()
            self._has_mail.clear()
            if self._outbox:
                await result_of(self._worker.send.remote(self.session, *self._mail()))

    def _mail(self) -> tuple[int, bytes]:
        messages, self._outbox = self._outbox, []
        return next(self._numbers), wire.encode(messages)

    def _lost(self, error: BaseException) -> None:
        if not self.session:
            return
        self.close()
        cause = str(error) if isinstance(error, EngineFault | ActorLost) else describe(error)
        fatal, its_fault = isinstance(error, EngineUnusable), isinstance(error, EngineFault)
        self._run.engine_down(self.index, cause, fatal, time.monotonic(), its_fault)
        self._changed()

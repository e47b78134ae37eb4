"""The assembler's side of one worker. Each session ends in one `engine_down`, and is not heard from after it."""

import asyncio
import itertools
import time
import uuid
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

import ray

from rollout_service import wire
from rollout_service.actors.calls import ActorLost, Tasks, result_of
from rollout_service.core.fleet import EngineInfo
from rollout_service.core.ledger import PauseMode
from rollout_service.core.messages import Abort, Generate, Recall, SampleEvent, Weights
from rollout_service.core.run import Run
from rollout_service.engines.api import EngineFault, EngineUnusable
from rollout_service.episodes.episode import Prompt
from rollout_service.episodes.runner import Mail
from rollout_service.errors import describe

SILENCE_SECONDS = 60
MAIL_BYTES = 4 * 2**20  # of prompts in one call, since Ray copies it several times


class WorkerLink:
    def __init__(
        self, index: int, worker: Any, run: Run, changed: Callable[[], None], prompt_of: Callable[[Generate], Prompt]
    ) -> None:
        self.index, self.worker, self._run, self._changed = index, worker, run, changed
        self._prompt_of = prompt_of
        self._last_prompt: tuple[str | None, int] | None = None
        self.session = ""
        self._tasks = Tasks(self._lost)
        self._outbox: deque[Generate | Abort | Recall] = deque()
        self._has_mail = asyncio.Event()

    def connect(self, queue: Any, seconds: float, connected: Callable[[EngineInfo], None]) -> None:
        if self.worker is not None:
            self.session, self._numbers = uuid.uuid4().hex, itertools.count()
            self._tasks.start(self._serve(queue, seconds, connected))

    def send(self, message: Generate | Abort | Recall) -> None:
        if self.session:
            self._outbox.append(message)
            self._has_mail.set()

    def relay(self, hosts: dict[int, Any]) -> None:
        if self.session:
            self.worker.relay.remote(self.session, hosts)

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
        holds, refusal = await result_of(self.worker.operate.remote(self.session, operation, *args))
        return holds, refusal

    def finish(self, holds: Weights | None, refusal: str | None) -> None:
        if refusal:
            self._run.engine_refused(self.index, refusal, holds, time.monotonic())
        else:
            self._run.fleet.done(self.index, holds, time.monotonic())
        self._changed()

    def close(self) -> None:
        self.session, self._last_prompt = "", None
        self._outbox.clear()
        self._tasks.cancel()

    def give_up(self, cause: str) -> None:
        self.worker.give_up.remote(self.session, cause)
        self._lost(ActorLost(cause))

    async def _serve(self, queue: Any, seconds: float, connected: Callable[[EngineInfo], None]) -> None:
        connect = self.worker.connect.options(max_task_retries=-1)  # which waits while Ray restarts the actor
        info = await self._answer(connect.remote(self.session, queue), seconds + SILENCE_SECONDS)
        connected(info)
        self._run.engine_connected(self.index, info, time.monotonic())
        self._tasks.start(self._deliver())
        while True:
            self._changed()
            await asyncio.sleep(0)  # the core answers the last events, and its orders go with this call
            gather = self._run.report_seconds(self.index)
            events = await self._answer(self.worker.poll.remote(self.session, *self._mail(), gather), SILENCE_SECONDS)
            self._run.report(self.index, wire.decode(events, list[SampleEvent]), time.monotonic())

    async def _answer(self, reference: Any, seconds: float) -> Any:
        try:
            async with asyncio.timeout(seconds):
                return await result_of(reference)
        except TimeoutError:
            ray.kill(self.worker, no_restart=False)
            raise ActorLost(f"its worker actor was silent for {seconds:g} s, or has no node to run on") from None

    async def _deliver(self) -> None:
        while True:
            await self._has_mail.wait()
            self._has_mail.clear()
            while self._outbox:
                await result_of(self.worker.send.remote(self.session, *self._mail()))

    def _mail(self) -> tuple[int, bytes]:
        mail: Mail = []
        size = 0
        while self._outbox and size < MAIL_BYTES:
            message = self._outbox.popleft()
            if isinstance(message, Generate) and (message.evaluation, message.row) != self._last_prompt:
                self._last_prompt = message.evaluation, message.row
                mail.append(prompt := self._prompt_of(message))
                size += len(prompt.row) + prompt.ids.nbytes
            mail.append(message)
        return next(self._numbers), wire.encode(mail)

    def _lost(self, error: BaseException) -> None:
        if not self.session:
            return
        self.close()
        cause = str(error) if isinstance(error, EngineFault | ActorLost) else describe(error)
        fatal, its_fault = isinstance(error, EngineUnusable), isinstance(error, EngineFault)
        self._run.engine_down(self.index, cause, fatal, time.monotonic(), its_fault)
        self._changed()

"""The assembler's side of one worker. Each session ends in one `engine_down`, and is not heard from after it."""

import asyncio
import itertools
import uuid
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

import ray

from rollout_service import wire
from rollout_service.actors.calls import ActorLost, Tasks, result_of
from rollout_service.core import events
from rollout_service.core.messages import Abort, EngineInfo, Generate, PauseMode, Recall, SampleEvent, Weights
from rollout_service.engines.api import EngineFault, EngineUnusable
from rollout_service.errors import describe
from rollout_service.worker.episodes import Prompt
from rollout_service.worker.runner import Mail

SILENCE_SECONDS = 60
MAIL_BYTES = 4 * 2**20  # of prompts in one call, since Ray copies it several times


class WorkerLink:
    def __init__(
        self,
        *,
        index: int,
        worker: Any,
        handle: Callable[[events.Event], None],
        report_seconds: Callable[[int], float],
        prompt_of: Callable[[Generate], Prompt],
    ) -> None:
        self.index = index
        self.worker = worker
        self._handle = handle
        self._report_seconds = report_seconds
        self._prompt_of = prompt_of
        self._last_prompt: tuple[str | None, int] | None = None
        self.session = ""
        self._tasks = Tasks(self._lost)
        self._outbox: deque[Generate | Abort | Recall] = deque()
        self._has_mail = asyncio.Event()

    def connect(self, queue: Any, seconds: float, connected: Callable[[EngineInfo], None]) -> None:
        if self.worker is not None:
            self.session = uuid.uuid4().hex
            self._numbers = itertools.count()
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
        loaded_weights, refusal = await self.operate("set_pause", mode)
        if refusal and not mode:
            self.give_up(f"it cannot resume: {refusal}")
        else:
            self.finish(loaded_weights, refusal)

    async def operate(self, operation: str, *args: object) -> tuple[Weights | None, str | None]:
        loaded_weights, refusal = await result_of(self.worker.operate.remote(self.session, operation, *args))
        return loaded_weights, refusal

    def finish(self, loaded_weights: Weights | None, refusal: str | None) -> None:
        self._handle(events.EngineAnswered(self.index, loaded_weights, refusal))

    def close(self) -> None:
        self.session = ""
        self._last_prompt = None
        self._outbox.clear()
        self._tasks.cancel()

    def give_up(self, cause: str) -> None:
        self.worker.give_up.remote(self.session, cause)
        self._lost(ActorLost(cause))

    async def _serve(self, queue: Any, seconds: float, connected: Callable[[EngineInfo], None]) -> None:
        connect = self.worker.connect.options(max_task_retries=-1)  # which waits while Ray restarts the actor
        info = await self._answer(connect.remote(self.session, queue), seconds + SILENCE_SECONDS)
        connected(info)
        self._handle(events.EngineConnected(self.index, info))
        self._tasks.start(self._deliver())
        while True:
            await asyncio.sleep(0)  # the core answers the last events, and its orders go with this call
            gather = self._report_seconds(self.index)
            report = await self._answer(self.worker.poll.remote(self.session, *self._mail(), gather), SILENCE_SECONDS)
            self._handle(events.EngineReported(self.index, wire.decode(report, list[SampleEvent])))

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
        fatal = isinstance(error, EngineUnusable)
        its_fault = isinstance(error, EngineFault)
        self._handle(events.EngineDown(engine=self.index, cause=cause, fatal=fatal, its_fault=its_fault))

"""The assembler's side of one worker. Each session ends in one `EngineDown`, and is not heard from after it."""

import asyncio
import itertools
import uuid
from collections import deque
from collections.abc import Callable, Coroutine

from rollout_service import clock, wire
from rollout_service.actors.calls import Actor, ActorLost, Tasks, kill, result_of, result_while_alive
from rollout_service.core import events
from rollout_service.core.events import EngineAnswered
from rollout_service.core.messages import (
    Abort,
    EngineInfo,
    Generate,
    PauseMode,
    Recall,
    SampleEvent,
    TransferRole,
    Weights,
)
from rollout_service.engines.errors import EngineFault, EngineUnusable
from rollout_service.episodes.messages import Prompt, WorkerMessage
from rollout_service.errors import describe
from rollout_service.protocol import TensorSpec

ACTOR_START_SECONDS = 60  # on top of the engine's own time
CALL_BYTES = 4 * 2**20  # of prompts in one call, since Ray copies it several times


class WorkerLink:
    def __init__(
        self,
        *,
        index: int,
        worker: Actor | None,
        handle: Callable[[events.Event], None],
        report_seconds: Callable[[int], float],
        prompt_of: Callable[[Generate], Prompt],
        silence_seconds: float,
    ) -> None:
        self.index = index
        self.worker = worker
        self._handle = handle
        self._report_seconds = report_seconds
        self._prompt_of = prompt_of
        self._silence_seconds = silence_seconds
        self._last_prompt: tuple[str | None, int] | None = None
        self.session = ""  # empty while the engine is down
        self._tasks = Tasks(self._lost)
        self._outbox: deque[Generate | Abort | Recall] = deque()
        self._has_messages = asyncio.Event()

    @property
    def _actor(self) -> Actor:
        assert self.worker  # one that has been drained never has a session
        return self.worker

    def connect(self, queue: Actor, seconds: float, connected: Callable[[EngineInfo], None]) -> None:
        """Begins a session. `seconds` is the engine's time to start, and `connected` is told before the core is."""
        if self.worker is not None:
            self.session = uuid.uuid4().hex
            self._numbers = itertools.count()
            self._tasks.start(self._serve(queue, seconds, connected))

    def send(self, message: Generate | Abort | Recall) -> None:
        if self.session:
            self._outbox.append(message)
            self._has_messages.set()

    def relay(self, hosts: dict[int, Actor | None]) -> None:
        if self.session:
            self._actor.relay.remote(self.session, hosts)

    def start(self, operation: Callable[[], Coroutine[None, None, None]]) -> None:
        """Runs it for as long as the session lasts. Its error ends the session."""
        if self.session:  # or the engine has gone down since the core asked
            self._tasks.start(operation())

    def load(self, weights: Weights) -> None:
        async def load() -> None:
            self.finish(await self._operate("load", weights))

        self.start(load)

    def set_pause(self, mode: PauseMode | None) -> None:
        async def set_pause() -> None:
            answer = await self._operate("set_pause", mode)
            if answer.refusal and not mode:
                self.give_up(f"it cannot resume: {answer.refusal}")
            else:
                self.finish(answer)

        self.start(set_pause)

    async def begin_transfer(self, role: TransferRole) -> EngineAnswered:
        return await self._operate("begin_transfer", role)

    async def receive(self, tensors: list[TensorSpec], weights: Weights) -> EngineAnswered:
        return await self._operate("receive", tensors, weights)

    async def end_transfer(self, weights: Weights | None) -> EngineAnswered:
        return await self._operate("end_transfer", weights)

    def finish(self, answer: EngineAnswered) -> None:
        """Tells the core that its command to this engine has been carried out, or refused."""
        self._handle(answer)

    def close(self) -> None:
        """Ends the session without a word to the core."""
        self.session = ""
        self._last_prompt = None
        self._outbox.clear()
        self._tasks.cancel()

    def give_up(self, cause: str) -> None:
        """Takes the engine down."""
        self._actor.give_up.remote(self.session, cause)
        self._lost(ActorLost(cause))

    async def _operate(self, method: str, *args: object) -> EngineAnswered:
        answer: EngineAnswered = await result_of(getattr(self._actor, method).remote(self.session, *args))
        return answer

    async def _serve(self, queue: Actor, seconds: float, connected: Callable[[EngineInfo], None]) -> None:
        connect = self._actor.connect.options(max_task_retries=-1)  # which waits while Ray restarts the actor
        try:
            async with clock.timeout(seconds + ACTOR_START_SECONDS):
                info = await result_of(connect.remote(self.session, queue))
        except TimeoutError:
            raise self._restart_actor(seconds + ACTOR_START_SECONDS) from None
        connected(info)
        self._handle(events.EngineConnected(self.index, info))
        self._tasks.start(self._deliver())
        while True:
            await asyncio.sleep(0)  # the core answers the last events, and its commands go with this call
            gather = self._report_seconds(self.index)
            number, messages = self._next_call()
            poll = self._actor.poll.remote(self.session, number, messages, gather_seconds=gather)
            try:
                report = await result_while_alive(poll, [self._actor], self._silence_seconds)
            except TimeoutError:
                raise self._restart_actor(self._silence_seconds) from None
            self._handle(events.EngineReported(self.index, wire.decode(report, list[SampleEvent])))

    def _restart_actor(self, silent_seconds: float) -> ActorLost:
        """Gives the error that ends the session."""
        kill(self._actor, restart=True)
        return ActorLost(f"its worker actor was silent for {silent_seconds:g} s, or has no node to run on")

    async def _deliver(self) -> None:
        """Sends what cannot wait for the next poll."""
        while True:
            await self._has_messages.wait()
            self._has_messages.clear()
            while self._outbox:
                number, messages = self._next_call()
                await result_of(self._actor.send.remote(self.session, number, messages))

    def _next_call(self) -> tuple[int, bytes]:
        """Its number, and the messages that wait."""
        messages: list[WorkerMessage] = []
        size = 0
        while self._outbox and size < CALL_BYTES:
            message = self._outbox.popleft()
            if isinstance(message, Generate) and (message.evaluation, message.row) != self._last_prompt:
                self._last_prompt = message.evaluation, message.row
                prompt = self._prompt_of(message)
                messages.append(prompt)
                size += len(prompt.row) + prompt.ids.nbytes + sum(map(len, (prompt.image_files or {}).values()))
            messages.append(message)
        return next(self._numbers), wire.encode(messages)

    def _lost(self, error: BaseException) -> None:
        if not self.session:
            return
        self.close()
        cause = str(error) if isinstance(error, EngineFault | ActorLost) else describe(error)
        fatal = isinstance(error, EngineUnusable)
        its_fault = isinstance(error, EngineFault)
        self._handle(events.EngineDown(engine=self.index, cause=cause, fatal=fatal, its_fault=its_fault))

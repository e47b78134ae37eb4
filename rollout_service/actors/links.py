"""The assembler's side of its calls to the other actors: the workers, the teachers and the queue.

Each session with a server ends in one `EngineDown` or `TeacherDown`, and is not heard from after it.
"""

import asyncio
import contextlib
import itertools
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from rollout_service import clock, wire
from rollout_service.actors.calls import Actor, ActorLost, Tasks, kill, result_of, result_while_alive
from rollout_service.actors.queue import Changes
from rollout_service.config.schema import Config
from rollout_service.core import events
from rollout_service.core.commands import Load, Operation, RecordEvaluation, RecordHeldOut, SetPause
from rollout_service.core.ledger import AnyEntry, Issued, Sealed, Steered
from rollout_service.core.messages import Abort, EngineInfo, Generate, Recall, SampleEvent
from rollout_service.engines.errors import EngineFault, EngineUnusable
from rollout_service.episodes.messages import Prompt, WorkerMessage
from rollout_service.errors import RolloutError, describe
from rollout_service.records import Ids

T = TypeVar("T")
ACTOR_START_SECONDS = 60  # on top of the server's own time
CALL_BYTES = 4 * 2**20  # of prompts in one call, since Ray copies it several times
GATHER_SECONDS = 0.5  # between two writes of the journal, when nobody waits for one


@dataclass(eq=False, kw_only=True)
class ServerLink(ABC):
    """Runs the sessions with one server's actor, and restarts that actor if it falls silent."""

    index: int
    actor: Actor | None  # None for an engine that has been drained, which never has a session
    queue: Actor
    config: Config
    handle: Callable[[events.Event], None]  # gives an event to the core
    session: str = ""  # its name; empty while the server is down

    def __post_init__(self) -> None:
        self._tasks = Tasks(self._lost)

    def connect(self) -> None:
        """Begins a session, which starts the server or reaches it."""
        if self.actor is not None:
            self.session = uuid.uuid4().hex
            self.start(self._serve)

    def start(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        """Runs `work` for as long as the session lasts. Its error ends the session."""
        if self.session:  # or the server has gone down since the core asked
            self._tasks.start(work())

    def close(self) -> None:
        """Ends the session without telling the core."""
        self.session = ""
        self._tasks.cancel()

    @abstractmethod
    async def _serve(self) -> None:
        """Connects to the actor, and passes its news to the core until an error ends the session."""

    @abstractmethod
    def _down(self, cause: str, error: BaseException) -> events.Event:
        """Returns the event that tells the core of the end of a session."""

    @property
    def _actor(self) -> Actor:
        assert self.actor
        return self.actor

    async def _connect_actor(self) -> Any:
        """Returns what the actor's `connect` does. The call waits while Ray restarts the actor."""
        seconds = self.config.engine.start_seconds + ACTOR_START_SECONDS
        connect = self._actor.connect.options(max_task_retries=-1)
        try:
            async with clock.timeout(seconds):
                return await result_of(connect.remote(self.session, self.queue))
        except TimeoutError:
            raise self._restart_actor(seconds) from None

    async def _while_alive(self, call: Awaitable[T]) -> T:
        try:
            return await result_while_alive(call, [self._actor], self.config.silence_seconds)
        except TimeoutError:
            raise self._restart_actor(self.config.silence_seconds) from None

    def _restart_actor(self, silent_seconds: float) -> ActorLost:
        """Kills the actor, so that Ray starts it again. Returns the error that ends the session."""
        kill(self._actor, restart=True)
        return ActorLost(f"its actor was silent for {silent_seconds:g} s, or has no node to run on")

    def _lost(self, error: BaseException) -> None:
        if self.session:
            self.close()
            cause = str(error) if isinstance(error, EngineFault | ActorLost) else describe(error)
            self.handle(self._down(cause, error))


class TeacherLink(ServerLink):
    """The link to one teacher actor."""

    async def score(self, group_id: int, assembly: bytes) -> None:
        """Has the teacher score the group that `assembly` describes to the queue, and tells the core."""
        if scored := await result_of(self._actor.score.remote(self.session, group_id, assembly)):
            self.handle(scored)

    async def _serve(self) -> None:
        await self._connect_actor()
        self.handle(events.TeacherConnected(self.index))
        await self._while_alive(self._actor.watch.remote(self.session))

    def _down(self, cause: str, error: BaseException) -> events.Event:
        return events.TeacherDown(server=self.index, cause=cause, fatal=isinstance(error, EngineUnusable))


@dataclass(eq=False, kw_only=True)
class WorkerLink(ServerLink):
    """The link to one worker. It bundles the core's messages, and polls for the worker's events."""

    report_seconds: Callable[[int], float]
    prompt_of: Callable[[Generate], Prompt]
    connected: Callable[[EngineInfo], None]  # is told before the core is

    def __post_init__(self) -> None:
        super().__post_init__()
        self._last_prompt: tuple[str | None, int] | None = None
        self._outbox: deque[Generate | Abort | Recall] = deque()
        self._has_messages = asyncio.Event()

    def send(self, message: Generate | Abort | Recall) -> None:
        """Queues a message for the next call to the worker."""
        if self.session:
            self._outbox.append(message)
            self._has_messages.set()

    def relay(self, hosts: dict[int, Actor | None]) -> None:
        """Tells the worker which other worker is to make each attempt's further turns."""
        if self.session:
            self._actor.relay.remote(self.session, hosts)

    async def carry_out(self, command: Load | SetPause) -> None:
        """Has the engine load weights or change its pause, and gives the core its answer."""
        answer = await self.operate(command)
        if answer.refusal and isinstance(command, SetPause) and not command.mode:
            self.give_up(f"it cannot resume: {answer.refusal}")
        else:
            self.finish(answer)

    async def operate(self, operation: Operation) -> events.EngineAnswered:
        """Has the engine carry out an operation, and returns its answer. Raises if the engine goes down."""
        answer: events.EngineAnswered = await result_of(self._actor.operate.remote(self.session, operation))
        return answer

    def finish(self, answer: events.EngineAnswered) -> None:
        """Tells the core that its command to this engine has been carried out, or refused."""
        self.handle(answer)

    def give_up(self, cause: str) -> None:
        """Takes the engine down."""
        self._actor.give_up.remote(self.session, cause)
        self._lost(ActorLost(cause))

    def close(self) -> None:
        super().close()
        self._last_prompt = None
        self._outbox.clear()

    async def _serve(self) -> None:
        self._numbers = itertools.count()
        info = await self._connect_actor()
        self.connected(info)
        self.handle(events.EngineConnected(self.index, info))
        self.start(self._deliver)
        while True:
            await asyncio.sleep(0)  # the core answers the last events, and its commands go with this call
            gather = self.report_seconds(self.index)
            number, messages = self._next_call()
            poll = self._actor.poll.remote(self.session, number, messages, gather_seconds=gather)
            reported = wire.decode(await self._while_alive(poll), list[SampleEvent])
            self.handle(events.EngineReported(self.index, reported))

    async def _deliver(self) -> None:
        """Sends the messages that cannot wait for the next poll."""
        while True:
            await self._has_messages.wait()
            self._has_messages.clear()
            while self._outbox:
                number, messages = self._next_call()
                await result_of(self._actor.send.remote(self.session, number, messages))

    def _next_call(self) -> tuple[int, bytes]:
        """Returns the next call's number, and the waiting messages that it carries, each after its prompt."""
        messages: list[WorkerMessage] = []
        size = 0
        while self._outbox and size < CALL_BYTES:
            message = self._outbox.popleft()
            if isinstance(message, Generate) and (message.evaluation, message.row) != self._last_prompt:
                self._last_prompt = message.evaluation, message.row
                prompt = self.prompt_of(message)
                messages.append(prompt)
                size += len(prompt.row) + prompt.ids.nbytes + sum(map(len, (prompt.image_files or {}).values()))
            messages.append(message)
        return next(self._numbers), wire.encode(messages)

    def _down(self, cause: str, error: BaseException) -> events.Event:
        fatal = isinstance(error, EngineUnusable)
        return events.EngineDown(engine=self.index, cause=cause, fatal=fatal, its_fault=isinstance(error, EngineFault))


class JournalLink:
    """Gathers the core's ledger entries and groups, and has the queue commit them in order, several at a time."""

    def __init__(self, queue: Actor) -> None:
        self._queue = queue
        self.changes = Changes()  # groups that are put here go with the next entry
        self._earlier: list[Changes] = []  # that wait for the next write too, each as a commit of its own
        self._due = asyncio.Event()
        self._urgent = asyncio.Event()
        self._next_write = asyncio.Event()  # each is set once its write has ended
        self._writing: asyncio.Event | None = None
        self.error: RolloutError | None = None

    def add(self, item: AnyEntry | RecordEvaluation) -> None:
        """Adds an item to the next write. A full batch is written at once, since a trainer may be waiting for it."""
        if isinstance(item, RecordEvaluation):
            self.changes.evaluations.append(item)
        else:
            self.changes.entries.append(item)
        if not isinstance(item, Issued):  # a crash forgets the work with the issue, so it can wait
            self._due.set()
        if isinstance(item, Sealed):
            self._urgent.set()
        if isinstance(item, Steered):  # the queue must know of added rows before it assembles a group of one
            self._earlier.append(self.changes)
            self.changes = Changes()

    def add_held_out(self, group: RecordHeldOut, prompt_ids: Ids) -> None:
        """Adds an evaluation's group and asks for a write, so that the queue need not hold a whole evaluation."""
        self.changes.held_out.append((group, prompt_ids))
        self._due.set()

    async def flush(self) -> None:
        """Returns once all that was added is durable, or `error` is set."""
        if self._due.is_set() and not self.error:
            self._urgent.set()
            await self._next_write.wait()
        elif self._writing:
            await self._writing.wait()

    async def run(self) -> None:
        """Writes until a write fails. Only one is under way at a time, which keeps them in order."""
        while True:
            await self._due.wait()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(GATHER_SECONDS):
                    await self._urgent.wait()
            commits = [wire.encode(changes) for changes in (*self._earlier, self.changes) if changes != Changes()]
            self._earlier = []
            self.changes = Changes()
            self._writing = self._next_write
            self._next_write = asyncio.Event()
            self._due.clear()
            self._urgent.clear()
            try:
                for commit in commits:
                    await result_of(self._queue.commit.remote(commit))
            except Exception as error:
                self.error = error if isinstance(error, RolloutError) else RolloutError(repr(error))
                self._next_write.set()
                raise
            finally:
                self._writing.set()

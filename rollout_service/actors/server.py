"""The base of the worker and teacher actors: one server, and the assembler's session with it.

A session lasts from `connect` until the server goes down or another assembler connects. Each call names its session,
and those for any other fail, so neither side can act on what the other has forgotten.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from rollout_service.actors.calls import Actor, ActorLost, Tasks
from rollout_service.engines.engine import Engine
from rollout_service.engines.errors import EngineFault, EngineUnusable
from rollout_service.errors import ConfigError, describe
from rollout_service.worker.teacher import TeacherServer

T = TypeVar("T")


class Session:
    """One connection of an assembler to this actor. An error in any of its tasks ends it."""

    def __init__(self, name: str = "", queue: Actor | None = None) -> None:
        self.name = name
        self.queue = queue
        self.connected = False
        self.fault: BaseException | None = None  # why it has ended
        self.ended = asyncio.Event()
        self.tasks = Tasks(self.end)

    def end(self, fault: BaseException) -> None:
        """Cancels the session's work, and keeps the first fault."""
        self.fault = self.fault or fault
        self.tasks.cancel()
        self.ended.set()


class ServerActor:
    """Connects to one server, watches it for as long as a session lasts, and stops it after a fault."""

    def __init__(self, server: Engine | TeacherServer, session: Session) -> None:
        self._server = server
        self._session = session
        self._server_free = asyncio.Lock()

    async def ping(self) -> None:
        pass

    async def _begin(self, session: Session, connect: Callable[[], Awaitable[T]]) -> T:
        """Replaces the session, and returns what `connect` does. A start that the last one began goes on first."""
        self._session.end(ActorLost("another assembler took over"))
        self._session = session
        async with self._server_free:
            try:
                result = await connect()
            except ConfigError as error:
                raise EngineUnusable(str(error)) from None
            except EngineFault as fault:
                raise await self._take_down(session, fault) from None
        if session.fault:
            raise session.fault
        session.connected = True
        session.tasks.start(self._server.watch())
        return result

    def _check_session(self, name: str) -> None:
        if name != self._session.name:
            raise ActorLost("its actor was restarted")

    async def _take_down(self, session: Session, fault: BaseException) -> BaseException:
        """Ends the session and stops the server. Returns the error that tells the assembler why."""
        session.end(fault)
        if isinstance(fault, ActorLost):
            return fault
        cause = await self._server.explain(fault) if isinstance(fault, EngineFault) else describe(fault)
        if session is self._session or not session.connected:  # or a later session is using the server
            self._server.stop()
        return EngineUnusable(cause) if isinstance(fault, EngineUnusable) else EngineFault(cause)

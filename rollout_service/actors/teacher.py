"""The teacher actor: one server of one teacher. It reads groups from the queue, and writes their scores back."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from rollout_service import wire
from rollout_service.actors.calls import Actor, ActorLost, result_of
from rollout_service.actors.run_spec import RunSpec
from rollout_service.core.events import TokensScored
from rollout_service.core.fleet.teachers import teacher_servers
from rollout_service.engines.engine import EngineSpec
from rollout_service.engines.errors import EngineFault, EngineUnusable, Refusal
from rollout_service.worker.teacher import TeacherServer

T = TypeVar("T")


class _Session:
    """It lasts from one `connect` to the next, or to a fault."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.fault: Exception | None = None
        self.calls: set[asyncio.Task[Any]] = set()

    def end(self, fault: Exception) -> None:
        self.fault = self.fault or fault
        for call in self.calls:
            call.cancel()


class Teacher:
    """Calls for any session but the present one fail."""

    def __init__(self, spec: RunSpec, number: int, gpus: float) -> None:
        spec.enter_process()
        config = spec.config_here()
        self._number = number
        self._entry, replica = teacher_servers(config)[number]
        files = spec.teacher_models.get(self._entry.name)
        engine_spec = EngineSpec(
            config=config,
            index=replica,
            url=self._entry.urls[replica] if self._entry.urls else None,
            gpus=gpus,
            keys=spec.keys,
            run_id=spec.run_id,
            logs=spec.run_dir / "logs",
            adapters=spec.run_dir,  # it loads none
            vocabulary=files.vocabulary if files else None,
            decode=str,  # and makes no text
            model=None if self._entry.urls else files,  # an attached one's files are only its tokenizer
        )
        self._server = TeacherServer(self._entry, engine_spec, spec.model_here())
        self._session = _Session("")
        self._server_free = asyncio.Lock()

    async def ping(self) -> None:
        pass

    async def connect(self, session: str) -> None:
        """A server that an earlier assembler has begun to start goes on starting."""
        async with self._server_free:
            self._session.end(ActorLost("another assembler took over"))
            self._session = _Session(session)
            await self._run(session, self._server.connect)

    async def watch(self, session: str) -> None:
        """Raises once the server is down."""
        await self._run(session, self._server.watch)

    async def score(self, session: str, queue: Actor, group_id: int, assembly: bytes) -> TokensScored:
        """The scores are in the queue when it returns."""
        stored = await result_of(queue.group.remote(assembly))
        if not stored:
            return TokensScored(server=self._number, group_id=group_id, refusal="it has been discarded")
        group = wire.open_group(wire.decode(stored, wire.StoredGroup))
        try:
            scores = await self._run(session, functools.partial(self._server.score, group))
        except Refusal as refusal:
            return TokensScored(server=self._number, group_id=group_id, refusal=str(refusal))
        await result_of(queue.add_teacher_scores.remote(assembly, self._entry.name, wire.encode(scores)))
        return TokensScored(server=self._number, group_id=group_id, kl=[each.kl for each in scores])

    async def stop(self) -> None:
        self._session.end(ActorLost("the service is stopping"))
        self._server.stop()

    async def _run(self, name: str, work: Callable[[], Coroutine[None, None, T]]) -> T:
        """A fault ends the session and the server, and each of that session's calls raises it."""
        session = self._session
        if name != session.name:
            raise ActorLost("the teacher actor was restarted")
        if not session.fault:
            call = asyncio.create_task(work())
            session.calls.add(call)
            await asyncio.wait([call])
            session.calls.remove(call)
            fault = None if call.cancelled() else call.exception()
            if isinstance(fault, EngineFault):
                await self._take_down(session, fault)
            elif not call.cancelled():
                return call.result()
        assert session.fault
        raise session.fault

    async def _take_down(self, session: _Session, fault: EngineFault) -> None:
        if not isinstance(fault, EngineUnusable):
            fault = EngineFault(await self._server.explain(fault))
        if not session.fault:  # or a later session is using the server
            session.end(fault)
            self._server.stop()

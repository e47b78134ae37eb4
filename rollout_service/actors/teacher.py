"""The teacher actor: one server of one teacher. It reads groups from the queue, and writes their scores back."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from rollout_service import wire
from rollout_service.actors.calls import Actor, ActorLost, result_of
from rollout_service.actors.run_spec import RunSpec
from rollout_service.core.events import TokensScored
from rollout_service.core.teachers import teacher_servers
from rollout_service.engines.engine import EngineSpec
from rollout_service.engines.errors import EngineFault, EngineUnusable, Refusal
from rollout_service.worker.teacher import TeacherServer

T = TypeVar("T")


class Teacher:
    """A session lasts from one `connect` to the next, or to a fault. Calls for any other session fail."""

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
        )
        self._server = TeacherServer(self._entry, engine_spec, spec.model)
        self._session = ""
        self._calls: set[asyncio.Future[object]] = set()
        self._server_free = asyncio.Lock()

    async def ping(self) -> None:
        pass

    async def connect(self, session: str) -> None:
        """A server that an earlier assembler has begun to start goes on starting."""
        async with self._server_free:
            self._begin(session)
            await self._run(session, self._server.connect())

    async def watch(self, session: str) -> None:
        """Raises once the server is down."""
        await self._run(session, self._server.watch())

    async def score(self, session: str, queue: Actor, group_id: int, assembly: bytes) -> TokensScored:
        """The scores are in the queue when it returns."""
        stored = await result_of(queue.group.remote(assembly))
        if not stored:
            return TokensScored(server=self._number, group_id=group_id, refusal="it has been discarded")
        try:
            scores = await self._run(
                session, self._server.score(wire.open_group(wire.decode(stored, wire.StoredGroup)))
            )
        except Refusal as refusal:
            return TokensScored(server=self._number, group_id=group_id, refusal=str(refusal))
        await result_of(queue.add_teacher_scores.remote(assembly, self._entry.name, wire.encode(scores)))
        return TokensScored(server=self._number, group_id=group_id, kl=[each.kl for each in scores])

    async def stop(self) -> None:
        self._begin("")
        self._server.stop()

    def _begin(self, session: str) -> None:
        self._session = session
        for call in self._calls:
            call.cancel()

    async def _run(self, session: str, work: Awaitable[T]) -> T:
        """A fault ends the session and the server. All of that session's calls then raise."""
        call = asyncio.ensure_future(self._explained(work))
        if session != self._session:
            call.cancel()
        self._calls.add(call)  # type: ignore[arg-type]
        await asyncio.wait([call])
        self._calls.remove(call)  # type: ignore[arg-type]
        if call.cancelled():
            raise ActorLost("its server has been stopped, or another assembler has taken over")
        if isinstance(call.exception(), EngineFault) and session == self._session:
            await self.stop()
        return call.result()

    async def _explained(self, work: Awaitable[T]) -> T:
        try:
            return await work
        except EngineUnusable:
            raise
        except EngineFault as fault:
            raise EngineFault(await self._server.explain(fault)) from None

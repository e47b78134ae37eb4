"""The teacher actor: one server of one teacher. It reads groups from the queue, and writes their scores back."""

import asyncio
from dataclasses import replace

from rollout_service import wire
from rollout_service.actors.calls import Actor, ActorLost, result_of
from rollout_service.actors.run_spec import RunSpec
from rollout_service.actors.server import ServerActor, Session
from rollout_service.core.events import TokensScored
from rollout_service.engines.errors import Refusal
from rollout_service.records import Group
from rollout_service.worker.teacher import TeacherServer


class Teacher(ServerActor):
    """Scores groups on one replica of a teacher. `index` is its number among the servers of all teachers."""

    _server: TeacherServer

    def __init__(self, spec: RunSpec, index: int, *, teacher: str, replica: int, gpus: float) -> None:
        spec.enter_process()
        self._index = index
        self._entry = entry = next(each for each in spec.config_here().teachers if each.name == teacher)
        files = spec.teacher_models.get(teacher)
        engine_spec = replace(
            spec.engine_spec(replica, entry.urls[replica] if entry.urls else None, decode=str),  # it makes no text
            gpus=gpus,
            keys=spec.keys[entry.engine_beside(spec.config.engine).kind],
            vocabulary=files.vocabulary if files else None,
            experts=None,
            model=None if entry.urls else files,  # an attached one's files are only its tokenizer
        )
        super().__init__(TeacherServer(entry, engine_spec, spec.model_here()), Session())

    async def connect(self, name: str, queue: Actor) -> None:
        """Begins the session of this name, and returns once the server is up."""
        await self._begin(Session(name, queue), self._server.connect)

    async def watch(self, name: str) -> None:
        """Waits until the session has ended, and raises the cause."""
        self._check_session(name)
        session = self._session
        await session.ended.wait()
        assert session.fault
        raise await self._take_down(session, session.fault)

    async def score(self, name: str, group_id: int, assembly: bytes) -> TokensScored | None:
        """Adds the teacher's log-probs to a group in the queue. Returns None if the session ends first."""
        self._check_session(name)
        session = self._session
        assert session.queue
        stored = await result_of(session.queue.group.remote(assembly))
        if session.fault:
            return None
        if not stored:
            return TokensScored(server=self._index, group_id=group_id, refusal="it has been discarded")
        scoring = session.tasks.start(self._scores_of(wire.open_group(wire.decode(stored, wire.StoredGroup))))
        await asyncio.wait([scoring])
        if session.fault:
            return None
        if isinstance(scores := scoring.result(), Refusal):
            return TokensScored(server=self._index, group_id=group_id, refusal=str(scores))
        await result_of(session.queue.add_teacher_scores.remote(assembly, self._entry.name, wire.encode(scores)))
        return TokensScored(server=self._index, group_id=group_id, kl=[each.kl for each in scores])

    async def stop(self) -> None:
        self._session.end(ActorLost("the service is stopping"))
        self._server.stop()

    async def _scores_of(self, group: Group) -> list[wire.TeacherScores] | Refusal:
        """Returns a group's scores. A refusal is returned too, since raising it would end the session."""
        try:
            return await self._server.score(group)
        except Refusal as refusal:
            return refusal

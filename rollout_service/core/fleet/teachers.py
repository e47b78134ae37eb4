"""Which server of each teacher scores which accepted group.

A group stays open until all teachers have scored it. So it is never journalled without its scores, and a slow teacher
holds back admission as a slow reward does. A server's crash may be due to any of its groups. Each of them is then tried
alone, and one that keeps bringing the server down fails.
"""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field

from rollout_service.config.schema import Config
from rollout_service.config.teachers import TeacherConfig
from rollout_service.core import events
from rollout_service.core.batching.admission import Admission
from rollout_service.core.commands import Command, ConnectTeacher, ScoreTokens
from rollout_service.core.fleet.servers import FleetServer
from rollout_service.core.open_group import OpenGroup
from rollout_service.core.report.snapshot import TeacherState
from rollout_service.errors import EngineFailed

FAULTS_BEFORE_FAILING = 3  # all but the first with the group alone on the server
_LOGPROB_BYTES = 4


@dataclass(slots=True, eq=False)
class _Job:
    """One group that one teacher has to score."""

    group: OpenGroup
    faults: int = 0


@dataclass(slots=True, eq=False, kw_only=True)
class _Replica(FleetServer):
    """One server of a teacher, with the groups that it is scoring."""

    teacher: "_Teacher"
    jobs: dict[int, _Job] = field(default_factory=dict)  # by group

    @property
    def has_suspect(self) -> bool:
        """Whether the server is scoring a group that has seen a fault."""
        return any(job.faults for job in self.jobs.values())


@dataclass(slots=True, eq=False)
class _Teacher:
    config: TeacherConfig
    servers: list[_Replica] = field(default_factory=list)
    waiting: list[tuple[int, _Job]] = field(default_factory=list)  # a heap: the lowest group id goes first

    def server_for(self, job: _Job) -> _Replica | None:
        """Returns the least busy server, if it can take the job. A group that has seen a fault is scored alone."""
        limit = 1 if job.faults else self.config.concurrency
        usable = [server for server in self.servers if server.free and not server.has_suspect]
        lightest = min(usable, key=lambda server: len(server.jobs), default=None)
        return lightest if lightest and len(lightest.jobs) < limit else None


class Teachers:
    """Has every teacher score each group that it is given, and then hands the group back to admission."""

    def __init__(self, config: Config, admission: Admission, emit: Callable[[Command], None]) -> None:
        self._admission = admission
        self._emit = emit
        self._teachers = {entry.name: _Teacher(entry) for entry in config.teachers}
        self._servers: list[_Replica] = []  # by teacher and then by replica, as the actors number them too
        for name, teacher in self._teachers.items():
            for _ in range(len(teacher.config.urls) or teacher.config.replicas):
                server = _Replica(
                    index=len(self._servers),
                    name=f"A server of the teacher {name}",
                    attached=bool(teacher.config.urls),
                    max_restarts=config.engine.max_restarts,
                    emit=emit,
                    teacher=teacher,
                )
                teacher.servers.append(server)
                self._servers.append(server)
        self._open: dict[OpenGroup, tuple[str | None, set[str]]] = {}  # its verdict, and the teachers that it awaits
        self.error: EngineFailed | None = None  # why a teacher is lost for good

    @property
    def were_up(self) -> bool:
        """Whether each teacher has had a server ready."""
        return all(any(server.was_up for server in teacher.servers) for teacher in self._teachers.values())

    @property
    def starting(self) -> bool:
        """Whether a teacher has no server but one that is loading its model, which has a timeout of its own."""
        loading = (server for server in self._servers if server.starting and not server.attached)
        return any(not any(other.free for other in server.teacher.servers) for server in loading)

    def add(self, group: OpenGroup, reason: str | None) -> None:
        """Queues a group for every teacher. `reason` is the filters' verdict, which admission is told afterwards."""
        self._admission.expect_verdict(group, accepted=reason is None)
        self._open[group] = (reason, set(self._teachers))
        for teacher in self._teachers.values():
            heapq.heappush(teacher.waiting, (group.group_id, _Job(group)))

    def handle(self, event: events.OfATeacher, now: float) -> bool:
        """Applies a server's event. Returns whether any group is closer to its end, as one is after a further fault."""
        server = self._servers[event.server]
        had_jobs = bool(server.jobs)
        match event:
            case events.TeacherConnected():
                server.connected()
            case events.TeacherDown():
                self._down(server, event, now)
            case events.TokensScored():
                self._answered(server, event)
        return had_jobs

    def tick(self, now: float) -> None:
        """Starts the servers whose back-off has ended, and forgets the groups that have been given up."""
        for server in self._servers:
            if server.start_if_due(now):
                self._emit(ConnectTeacher(server.index))
        for group in [group for group in self._open if group.cancelled]:
            del self._open[group]

    def fill(self) -> None:
        """Gives waiting groups to the servers that can take them."""
        for teacher in self._teachers.values():
            while teacher.waiting:
                group_id, job = teacher.waiting[0]
                if not job.group.cancelled:
                    server = teacher.server_for(job)
                    if not server:
                        break
                    server.jobs[group_id] = job
                    self._emit(ScoreTokens(server.index, self._admission.assembly(job.group)))
                heapq.heappop(teacher.waiting)

    def states(self) -> list[TeacherState]:
        """Returns each teacher's state, for a snapshot."""
        return [
            TeacherState(
                name=name,
                servers=len(teacher.servers),
                up=sum(server.free for server in teacher.servers),
                samples=sum(len(group.seeds) for group, (_, awaited) in self._open.items() if name in awaited),
                cause=next((server.cause for server in teacher.servers if server.cause), None),
            )
            for name, teacher in self._teachers.items()
        ]

    def _answered(self, server: _Replica, event: events.TokensScored) -> None:
        config = server.teacher.config
        group = server.jobs.pop(event.group_id).group
        server.worked()
        if group.cancelled:
            return
        if event.refusal:
            self._admission.failed(group, "teacher", f"the teacher {config.name} cannot score it: {event.refusal}")
            return
        for result, kl in zip(group.in_order(), event.kl, strict=True):
            result.scores[config.kl_score] = kl
            result.stored_bytes += _LOGPROB_BYTES * result.tokens
        reason, awaited = self._open[group]
        awaited.remove(config.name)
        if not awaited:
            del self._open[group]
            self._admission.filtered(group, reason)

    def _down(self, server: _Replica, event: events.TeacherDown, now: float) -> None:
        teacher = server.teacher
        name = teacher.config.name
        # A crash on a suspect counts against that group, and not against the server.
        server.failed(event.cause, fatal=event.fatal, uses_a_restart=not server.has_suspect, now=now)
        # Replicas are alike, so what one can never do is a fault of the settings.
        if event.fatal or all(each.gone for each in teacher.servers):
            self.error = self.error or EngineFailed(f"The teacher {name} cannot be used: {event.cause}")
        for group_id, job in server.jobs.items():
            job.faults += 1
            if job.faults < FAULTS_BEFORE_FAILING:
                heapq.heappush(teacher.waiting, (group_id, job))
            elif not job.group.cancelled:
                cause = f"the teacher {name} keeps going down while it scores it: {event.cause}"
                self._admission.failed(job.group, "teacher", cause)
        server.jobs.clear()

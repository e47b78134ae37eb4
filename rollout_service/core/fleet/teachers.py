"""Has each teacher score the groups that the filters keep, and keeps the teachers' servers going.

A group stays open until all teachers have scored it. So it is never journalled without its scores, and a slow teacher
holds back admission as a slow reward does. A server's crash may be due to any of its groups. Each of them is then tried
alone, and one that keeps bringing the server down fails.
"""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from rollout_service.config.schema import Config
from rollout_service.config.teachers import TeacherConfig
from rollout_service.core import events
from rollout_service.core.commands import Command, ConnectTeacher, ScoreTokens, Warn
from rollout_service.core.fleet.engines import RESTART_SECONDS
from rollout_service.core.open_group import OpenGroup
from rollout_service.core.report.snapshot import TeacherState
from rollout_service.errors import EngineFailed

FAULTS_BEFORE_FAILING = 3  # all but the first with the group alone on the server
_LOGPROB_BYTES = 4


@dataclass(slots=True, eq=False)
class _Job:
    """One group, for one teacher."""

    group: OpenGroup
    faults: int = 0


@dataclass(slots=True, eq=False)
class _Server:
    number: int  # among those of all teachers
    up: bool = False
    connect_at: float | None = -math.inf  # None while it is up, starting or dead
    failures: int = 0  # since it last answered for a group
    dead: bool = False
    cause: str | None = None  # of its last failure, while it is not up
    jobs: dict[int, _Job] = field(default_factory=dict)  # by group

    @property
    def starting(self) -> bool:
        return not self.up and not self.dead and self.connect_at is None


@dataclass(slots=True, eq=False)
class _Teacher:
    config: TeacherConfig
    servers: list[_Server]
    was_up: bool = False
    waiting: list[tuple[int, _Job]] = field(default_factory=list)  # a heap: the lowest group id is due first


def teacher_servers(config: Config) -> list[tuple[TeacherConfig, int]]:
    """Each server's teacher and replica, by the server's number."""
    return [(entry, replica) for entry in config.teachers for replica in range(len(entry.urls) or entry.replicas)]


class Teachers:
    """`scored` is given a group and its verdict once all have answered. `failed` is given a group and the cause."""

    def __init__(
        self,
        *,
        config: Config,
        emit: Callable[[Command], None],
        command_for: Callable[[int, OpenGroup], ScoreTokens],
        scored: Callable[[OpenGroup, str | None], None],
        failed: Callable[[OpenGroup, str], None],
    ) -> None:
        self._emit = emit
        self._command_for = command_for
        self._scored = scored
        self._failed = failed
        self._max_restarts = config.engine.max_restarts
        self._teachers = {entry.name: _Teacher(entry, []) for entry in config.teachers}
        self._servers: list[tuple[_Teacher, _Server]] = []
        for number, (entry, _) in enumerate(teacher_servers(config)):
            teacher = self._teachers[entry.name]
            teacher.servers.append(_Server(number))
            self._servers.append((teacher, teacher.servers[-1]))
        self._open: dict[OpenGroup, tuple[str | None, set[str]]] = {}  # its verdict, and the teachers that it awaits
        self.error: EngineFailed | None = None

    @property
    def were_up(self) -> bool:
        """Whether each teacher has had a server ready."""
        return all(teacher.was_up for teacher in self._teachers.values())

    @property
    def starting(self) -> bool:
        """Whether a teacher has no server but one that is loading its model, which has a deadline of its own."""
        return any(
            not each.config.urls and not _is_up(each) and any(server.starting for server in each.servers)
            for each in self._teachers.values()
        )

    def add(self, group: OpenGroup, reason: str | None) -> None:
        """`reason` is the filters' verdict, which `scored` is given back."""
        self._open[group] = (reason, set(self._teachers))
        for teacher in self._teachers.values():
            heapq.heappush(teacher.waiting, (group.group_id, _Job(group)))

    def handle(self, event: events.OfATeacher, now: float) -> bool:
        """Returns whether any group is closer to its end, as one is that has seen a further fault."""
        teacher, server = self._servers[event.server]
        had_jobs = bool(server.jobs)
        if isinstance(event, events.TeacherConnected):
            server.up = True
            server.cause = None
            teacher.was_up = True
        elif isinstance(event, events.TeacherDown):
            self._down(teacher, server, event, now)
        else:
            self._answered(teacher, server, event)
        return had_jobs

    def tick(self, now: float) -> None:
        """Starts the servers that are due, and forgets the groups that have been given up."""
        for _, server in self._servers:
            if server.connect_at is not None and now >= server.connect_at:
                server.connect_at = None
                self._emit(ConnectTeacher(server.number))
        for group in [group for group in self._open if group.cancelled]:
            del self._open[group]

    def fill(self) -> None:
        """Gives waiting groups to the servers that have room."""
        for teacher in self._teachers.values():
            while teacher.waiting:
                group_id, job = teacher.waiting[0]
                if not job.group.cancelled:
                    server = _server_for(job, teacher)
                    if not server:
                        break
                    server.jobs[group_id] = job
                    self._emit(self._command_for(server.number, job.group))
                heapq.heappop(teacher.waiting)

    def states(self) -> list[TeacherState]:
        """One for each teacher."""
        return [
            TeacherState(
                name=name,
                servers=len(teacher.servers),
                up=sum(server.up for server in teacher.servers),
                samples=sum(len(group.seeds) for group, (_, awaited) in self._open.items() if name in awaited),
                cause=next((server.cause for server in teacher.servers if server.cause), None),
            )
            for name, teacher in self._teachers.items()
        ]

    def _answered(self, teacher: _Teacher, server: _Server, event: events.TokensScored) -> None:
        group = server.jobs.pop(event.group_id).group
        server.failures = 0
        if group.cancelled:
            return
        if event.refusal:
            self._failed(group, f"the teacher {teacher.config.name} cannot score it: {event.refusal}")
            return
        for result, kl in zip(group.in_order(), event.kl, strict=True):
            result.scores[teacher.config.kl_score] = kl
            result.stored_bytes += _LOGPROB_BYTES * result.tokens
        reason, awaited = self._open[group]
        awaited.remove(teacher.config.name)
        if not awaited:
            del self._open[group]
            self._scored(group, reason)

    def _down(self, teacher: _Teacher, server: _Server, event: events.TeacherDown, now: float) -> None:
        name = teacher.config.name
        server.up = False
        server.cause = event.cause
        if not any(job.faults for job in server.jobs.values()):  # a suspect's crashes count against it instead
            server.failures += 1
        server.dead = event.fatal or server.failures > self._max_restarts
        if not server.dead:
            first, longest = RESTART_SECONDS
            server.connect_at = now + min(first * 2 ** min(server.failures, 32), longest)
            self._emit(Warn(f"A server of the teacher {name} is down, and will be tried again: {event.cause}"))
        # Replicas are alike, so what one can never do is a fault of the settings.
        if event.fatal or all(each.dead for each in teacher.servers):
            self.error = self.error or EngineFailed(f"The teacher {name} cannot be used: {event.cause}")
        jobs = list(server.jobs.values())
        server.jobs.clear()
        for job in jobs:
            job.faults += 1
            if job.faults < FAULTS_BEFORE_FAILING:
                heapq.heappush(teacher.waiting, (job.group.group_id, job))
            else:
                self._failed(job.group, f"the teacher {name} keeps going down while it scores it: {event.cause}")


def _is_up(teacher: _Teacher) -> bool:
    return any(server.up for server in teacher.servers)


def _server_for(job: _Job, teacher: _Teacher) -> _Server | None:
    """The lightest, if it has room. A group that has seen a fault has its server to itself."""
    room = 1 if job.faults else teacher.config.concurrency
    free = [each for each in teacher.servers if each.up and not any(other.faults for other in each.jobs.values())]
    lightest = min(free, key=lambda server: len(server.jobs), default=None)
    return lightest if lightest and len(lightest.jobs) < room else None

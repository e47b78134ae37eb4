"""Starts and stops the worker and teacher actors, each on GPUs of its own."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Iterable

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollout_service.actors import cluster, gpus, ray_environment
from rollout_service.actors.calls import Actor, ActorLost, kill, result_of
from rollout_service.actors.roster import Member, Roster
from rollout_service.actors.run_spec import RunSpec
from rollout_service.actors.teacher import Teacher
from rollout_service.actors.worker import Worker
from rollout_service.config.engines.base import engine_url
from rollout_service.errors import EngineFailed, InvalidRequest

STOP_SECONDS = 5
_log = logging.getLogger(__name__)


class ServerPool:
    """A numbered list of worker or teacher actors, with the GPUs that each has reserved."""

    def __init__(self) -> None:
        self.actors: list[Actor | None] = []  # None once it has been released
        self.reservations: list[PlacementGroup | None] = []

    def start(
        self, actor: type, spec: RunSpec, num_gpus: float, reservation: PlacementGroup | None, **own: object
    ) -> None:
        """Starts an actor with the next number, on its reservation if it has one. Ray restarts it if it dies."""
        strategy = PlacementGroupSchedulingStrategy(reservation, 0) if reservation else "SPREAD"
        new = cluster.remote(actor, num_gpus=num_gpus, max_restarts=-1, scheduling_strategy=strategy)
        self.actors.append(new(spec, len(self.actors), **own))
        self.reservations.append(reservation)

    def stop(self) -> None:
        """Stops every actor and its server, and frees their GPUs."""
        if stops := [actor.stop.remote() for actor in self.actors if actor]:
            ray.wait(stops, num_returns=len(stops), timeout=STOP_SECONDS)
        for index in range(len(self.actors)):
            self._release(index)

    def _release(self, index: int) -> None:
        if actor := self.actors[index]:
            kill(actor)
            if reservation := self.reservations[index]:
                ray.util.remove_placement_group(reservation)
            self.actors[index] = None


class TeacherPool(ServerPool):
    """The teacher actors, by teacher and then by replica, as the core numbers them too."""

    def start_all(self, spec: RunSpec) -> None:
        """Reserves GPUs for each teacher, and starts its actors. Call it once the engines have reserved theirs."""
        for entry in spec.config.teachers:
            for taken in filter(None, spec.reservations + self.reservations):
                taken.wait(STOP_SECONDS)  # until Ray has placed it, its GPUs would count as free
            settings = entry.engine_beside(spec.config.engine)
            try:
                reservations = gpus.allocate(settings)
            except EngineFailed as error:
                message = f"The teacher {entry.name} has the settings of an engine, and lacks GPUs. {error}"
                raise EngineFailed(message) from None
            each = settings.gpus_wanted if reservations else 0
            for replica, reservation in itertools.zip_longest(range(settings.count), reservations):
                self.start(Teacher, spec, each, reservation, teacher=entry.name, replica=replica, gpus=each)


class WorkerPool(ServerPool):
    """The worker actors, by engine. It follows the roster as engines are added and drained."""

    def __init__(self, spec: RunSpec, roster: Roster) -> None:
        super().__init__()
        self._spec = spec
        self._roster = roster
        if spec.gpus:
            for index in roster.in_use[len(spec.reservations) :]:
                _log.warning("There are no GPUs for engine %d, so it is drained. add-engine starts another.", index)
                roster.drain(index)
        reservations = iter(spec.reservations)
        for member in roster.members:
            if member.drained:
                self.actors.append(None)
                self.reservations.append(None)
            else:
                self.start(Worker, spec, spec.gpus, next(reservations, None), url=member.url)

    @property
    def staying(self) -> list[Actor | None]:
        """The workers, with None for each engine that has been drained or is being drained."""
        members = self._roster.members
        return [None if member.drained else worker for member, worker in zip(members, self.actors, strict=True)]

    def add(self, url: str | None, call: str) -> int:
        """Starts one more worker, and returns its engine's number. `url` is the server that it is to attach to."""
        members = self._roster.members
        for index, member in enumerate(members):
            if member.call == call:
                return index
        if bool(url) != bool(self._spec.config.engine.urls):
            raise InvalidRequest("Give the server's address if this run's engines are attached, and only then.")
        try:
            url = url and engine_url(url)
        except ValueError as error:
            raise InvalidRequest(f"The server's address: {error}.") from None
        if url and any(worker and url == member.url for worker, member in zip(self.actors, members, strict=True)):
            raise InvalidRequest(f"{url} is an engine of this run already.")
        if lack := gpus.shortage(1, self._spec.gpus):
            raise InvalidRequest(f"{lack} {self._way_to_more_gpus()}")
        self._roster.add(Member(url, call))
        reservation = gpus.reserve(self._spec.gpus) if self._spec.gpus else None
        self.start(Worker, self._spec, self._spec.gpus, reservation, url=url)
        return len(self.actors) - 1

    async def dismiss(self, indices: Iterable[int]) -> None:
        """Stops the workers of drained engines, if they still run, and frees their GPUs."""
        for index in indices:
            if worker := self.actors[index]:
                self._roster.drain(index)  # in case the call that asked for it never got its answer
                with contextlib.suppress(ActorLost, TimeoutError):
                    await asyncio.wait_for(result_of(worker.stop.remote()), STOP_SECONDS)
                self._release(index)

    def _way_to_more_gpus(self) -> str:
        if ray_environment.has_cluster():
            return "Add a node first."
        if chosen := self._spec.config.engine.gpus:
            return f"The run has only engine.gpus {chosen}. Add to that, and start it again."
        return "The run has only the GPUs that were visible when it started."

"""The worker actors, and the GPUs that each has to itself."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollout_service.actors import cluster, gpus, ray_environment
from rollout_service.actors.calls import Actor, ActorLost, kill, result_of
from rollout_service.actors.roster import Member, Roster
from rollout_service.actors.run_spec import RunSpec
from rollout_service.actors.worker import Worker
from rollout_service.config.engines.base import engine_url
from rollout_service.errors import InvalidRequest

STOP_SECONDS = 5
_log = logging.getLogger(__name__)


class WorkerPool:
    def __init__(self, spec: RunSpec, roster: Roster) -> None:
        self._spec = spec
        self._roster = roster
        self.workers: list[Actor | None] = []  # by engine; None once it is dismissed
        self._reservations: list[PlacementGroup | None] = []
        if spec.gpus:
            for index in roster.in_use[len(spec.reservations) :]:
                _log.warning("There are no GPUs for engine %d, so it is drained. add-engine starts another.", index)
                roster.drain(index)
        reservations = iter(spec.reservations)
        for member in roster.members:
            if member.drained:
                self.workers.append(None)
                self._reservations.append(None)
            else:
                self._start(member.url, next(reservations, None))

    @property
    def staying(self) -> list[Actor | None]:
        """The workers, with None for those that are being drained too."""
        members = self._roster.members
        return [None if member.drained else worker for member, worker in zip(members, self.workers, strict=True)]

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
        if url and any(worker and url == member.url for worker, member in zip(self.workers, members, strict=True)):
            raise InvalidRequest(f"{url} is an engine of this run already.")
        if lack := gpus.shortage(1, self._spec.gpus):
            raise InvalidRequest(f"{lack} {self._way_to_more_gpus()}")
        self._roster.add(Member(url, call))
        self._start(url, gpus.reserve(self._spec.gpus) if self._spec.gpus else None)
        return len(self.workers) - 1

    def drain(self, index: int) -> None:
        """The engine is left out of every later start. Its worker stays until it is dismissed."""
        self._roster.drain(index)

    async def dismiss(self, indices: Iterable[int]) -> None:
        """Stops those of these workers that are still there, and frees their GPUs."""
        for index in indices:
            if worker := self.workers[index]:
                self.drain(index)  # in case the call that asked for it never got its answer
                with contextlib.suppress(ActorLost, TimeoutError):
                    await asyncio.wait_for(result_of(worker.stop.remote()), STOP_SECONDS)
                self._release(index)

    def stop(self) -> None:
        stops = [worker.stop.remote() for worker in self.workers if worker]
        ray.wait(stops, num_returns=len(stops), timeout=STOP_SECONDS)
        for index in range(len(self.workers)):
            self._release(index)

    def _way_to_more_gpus(self) -> str:
        if ray_environment.has_cluster():
            return "Add a node first."
        if chosen := self._spec.config.engine.gpus:
            return f"The run has only engine.gpus {chosen}. Add to that, and start it again."
        return "The run has only the GPUs that were visible when it started."

    def _start(self, url: str | None, reservation: PlacementGroup | None) -> None:
        index = len(self.workers)
        strategy = PlacementGroupSchedulingStrategy(reservation, 0) if reservation else "SPREAD"
        worker = cluster.remote(Worker, num_gpus=self._spec.gpus, max_restarts=-1, scheduling_strategy=strategy)
        self.workers.append(worker(self._spec, index, url))
        self._reservations.append(reservation)

    def _release(self, index: int) -> None:
        worker = self.workers[index]
        if not worker:
            return
        kill(worker)
        if reservation := self._reservations[index]:
            ray.util.remove_placement_group(reservation)
        self.workers[index] = None

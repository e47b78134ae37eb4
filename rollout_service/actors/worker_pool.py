"""The worker actors, and the GPUs that each has to itself."""

import asyncio
import contextlib
import time
from collections.abc import Iterable

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollout_service.actors import cluster, ray_environment
from rollout_service.actors.calls import Actor, ActorLost, result_of
from rollout_service.actors.run_spec import RunSpec
from rollout_service.actors.worker import Worker
from rollout_service.config.engine import EngineConfig, engine_url
from rollout_service.errors import EngineFailed, InvalidRequest

STOP_SECONDS = 5


class WorkerPool:
    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec
        self.workers: list[Actor | None] = []  # by engine; None once it is dismissed
        self.leaving: set[int] = set()  # kept here too, since it must outlive an assembler
        self._urls: list[str | None] = []
        self._reservations: list[PlacementGroup | None] = []
        for index in range(spec.config.engine.count):
            self._start(spec.config.engine.urls[index] if spec.config.engine.urls else None)

    def add(self, url: str | None) -> int:
        """Starts one more worker, and returns its engine's number. `url` is the server that it is to attach to."""
        if bool(url) != bool(self._spec.config.engine.urls):
            raise InvalidRequest("Give the server's address if this run's engines are attached, and only then.")
        try:
            url = url and engine_url(url)
        except ValueError as error:
            raise InvalidRequest(f"The server's address: {error}.") from None
        if url and any(worker and url == used for worker, used in zip(self.workers, self._urls, strict=True)):
            raise InvalidRequest(f"{url} is an engine of this run already.")
        if lack := _shortage(1, self._spec.gpus):
            raise InvalidRequest(f"{lack} Add a node first.")
        self._start(url)
        return len(self.workers) - 1

    async def dismiss(self, indices: Iterable[int]) -> None:
        """Stops those of these workers that are still there, and frees their GPUs."""
        for index in indices:
            if worker := self.workers[index]:
                with contextlib.suppress(ActorLost, TimeoutError):
                    await asyncio.wait_for(result_of(worker.stop.remote()), STOP_SECONDS)
                self._release(index)

    def stop(self) -> None:
        stops = [worker.stop.remote() for worker in self.workers if worker]
        ray.wait(stops, num_returns=len(stops), timeout=STOP_SECONDS)
        for index in range(len(self.workers)):
            self._release(index)

    def _start(self, url: str | None) -> None:
        """A placement group holds an engine's GPUs while its worker restarts, and moves if their node is lost."""
        gpus = self._spec.gpus
        index = len(self.workers)
        reservation = ray.util.placement_group([{"GPU": gpus}]) if gpus else None
        strategy = PlacementGroupSchedulingStrategy(reservation, 0) if reservation else "SPREAD"
        worker = cluster.remote(Worker, num_gpus=gpus, max_restarts=-1, scheduling_strategy=strategy)
        self.workers.append(worker(self._spec, index, url))
        self._urls.append(url)
        self._reservations.append(reservation)

    def _release(self, index: int) -> None:
        worker = self.workers[index]
        if not worker:
            return
        ray.kill(worker)
        if reservation := self._reservations[index]:
            ray.util.remove_placement_group(reservation)
        self.workers[index] = None
        self.leaving.add(index)


def gpus_for_each(config: EngineConfig) -> float:
    """Waits for a cluster that may still be growing, and then says what it lacks."""
    gpus = config.gpus_per_replica
    if config.urls:
        return 0
    if gpus is None:
        has_gpus = bool(ray.cluster_resources().get("GPU"))
        gpus = 1 if has_gpus and config.args.get("device") != "cpu" else 0
    deadline = time.monotonic() + (config.gpu_wait_seconds if ray_environment.has_cluster() else 0)
    while lack := _shortage(config.replicas, gpus):
        if time.monotonic() > deadline:
            raise EngineFailed(
                f"{lack} Lower engine.replicas or engine.gpus_per_replica, or raise engine.gpu_wait_seconds."
            )
        time.sleep(1)
    return gpus


def _shortage(engines: int, gpus: float) -> str | None:
    if not gpus:
        return None
    free = [node.get("GPU", 0) for node in ray._private.state.available_resources_per_node().values()]  # noqa: SLF001
    if sum(int(count / gpus + 1e-9) for count in free) >= engines:  # an engine's GPUs are on one node
        return None
    return (
        f"{engines} engines with {gpus:g} GPUs each need {engines * gpus:g} GPUs, but the cluster has {sum(free):g} "
        f"free (at most {max(free, default=0):g} on one node) of {ray.cluster_resources().get('GPU', 0):g}."
    )

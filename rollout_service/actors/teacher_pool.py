"""The teacher actors, and the GPUs that each has to itself."""

import contextlib
from collections.abc import Iterator

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollout_service.actors import cluster, gpus
from rollout_service.actors.calls import Actor, kill
from rollout_service.actors.run_spec import RunSpec
from rollout_service.actors.teacher import Teacher
from rollout_service.actors.worker_pool import STOP_SECONDS
from rollout_service.config.engines.base import EngineConfig
from rollout_service.config.teachers import TeacherConfig
from rollout_service.core.fleet.teachers import teacher_servers
from rollout_service.errors import EngineFailed


@contextlib.contextmanager
def teacher_actors(spec: RunSpec) -> Iterator[list[Actor]]:
    """One for each server, by its number. Call it once the engines have their GPUs."""
    actors: list[Actor] = []
    with contextlib.ExitStack() as stack:
        allocations = {}
        taken = list(spec.reservations)
        for entry in spec.config.teachers:
            allocations[entry.name] = _allocate(entry, spec.config.engine, taken)
            taken += allocations[entry.name].reservations
            for reservation in allocations[entry.name].reservations:
                stack.callback(ray.util.remove_placement_group, reservation)
        stack.callback(_stop, actors)
        for number, (entry, replica) in enumerate(teacher_servers(spec.config)):
            given = allocations[entry.name]
            strategy = PlacementGroupSchedulingStrategy(given.reservations[replica], 0) if given.each else "SPREAD"
            teacher = cluster.remote(Teacher, num_gpus=given.each, max_restarts=-1, scheduling_strategy=strategy)
            actors.append(teacher(spec, number, given.each))
        yield actors


def _allocate(entry: TeacherConfig, policy: EngineConfig, taken: list[PlacementGroup]) -> gpus.Allocation:
    for reservation in taken:  # until Ray has placed them, their GPUs would count as free
        reservation.wait(STOP_SECONDS)
    try:
        return gpus.allocate(entry.engine_beside(policy))
    except EngineFailed as error:
        raise EngineFailed(f"The teacher {entry.name} has the settings of an engine, and lacks GPUs. {error}") from None


def _stop(actors: list[Actor]) -> None:
    if actors:
        ray.wait([actor.stop.remote() for actor in actors], num_returns=len(actors), timeout=STOP_SECONDS)
    for actor in actors:
        kill(actor)

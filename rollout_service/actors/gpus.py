"""Which GPUs a run's engines get: choosing them on one machine, and reserving them in Ray."""

import logging
import os
import time

import ray
from ray._private.accelerators import NvidiaGPUAcceleratorManager
from ray.util.placement_group import PlacementGroup

from rollout_service.actors import ray_environment
from rollout_service.client.launch import REPORT_VARIABLE
from rollout_service.config.engines.base import EngineConfig
from rollout_service.errors import ConfigError, EngineFailed

_POLL_SECONDS = 0.2
_log = logging.getLogger(__name__)


def show_only(gpus: list[int]) -> None:
    """Makes these the GPUs of this process, and so of a private Ray that it starts later."""
    present = NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()  # whatever is visible
    if missing := [gpu for gpu in gpus if gpu >= present]:
        found = f"{present}, numbered from 0" if present else "none, or its NVIDIA driver does not answer"
        raise ConfigError(f"engine.gpus: there is no GPU {missing[0]}. This machine has {found}.")
    chosen = ",".join(map(str, gpus))
    inherited = os.environ.get("CUDA_VISIBLE_DEVICES", chosen)
    if not set(chosen.split(",")) <= set(inherited.split(",")):
        _log.warning(
            "engine.gpus takes the GPUs %s of this machine, despite CUDA_VISIBLE_DEVICES=%s.", chosen, inherited
        )
    os.environ["CUDA_VISIBLE_DEVICES"] = chosen


def allocate(config: EngineConfig, engines: int | None = None) -> list[PlacementGroup]:
    """Reserves each engine's GPUs. It waits for a cluster that may still be growing, and then raises what it lacks.

    `engines` replaces `engine.replicas` as their number. Those beyond `engine.replicas` are left out if GPUs are short.
    Engines that run on CPUs get no reservations.
    """
    each = config.gpus_wanted
    if not each:
        return []
    in_cluster = ray_environment.has_cluster()
    seconds = config.gpu_wait_seconds if in_cluster else 0
    engines = engines or config.replicas
    needed = min(engines, config.replicas)
    while not seconds and engines > needed and shortage(engines, each):
        engines -= 1
    lack = shortage(engines, each)
    if lack and not seconds:
        return _do_without(config, lack)
    reservations = [reserve(each) for _ in range(engines)]  # an autoscaler adds nodes for those that wait
    if lack:
        hint = " For a cluster of CPUs, set engine.gpus_per_replica to 0." if _may_use_cpus(config) else ""
        _log.warning("%s Waiting up to %g s for more.%s", lack, seconds, hint)
        placed = _wait_for(reservations, seconds)
        kept = placed if len(placed) >= needed else []
        for reservation in reservations:
            if reservation not in kept:
                ray.util.remove_placement_group(reservation)
        if not kept:
            return _do_without(config, f"{lack} After {seconds:g} s, {len(placed)} of the engines had theirs.")
        reservations = kept
    return reservations


def warn_of_the_trainers(config: EngineConfig, reservations: list[PlacementGroup]) -> None:
    """Warns that the engines take the first GPUs, which a trainer that launched the service probably uses too."""
    if reservations and REPORT_VARIABLE in os.environ and not ray_environment.has_cluster() and not config.gpus:
        _log.warning("The engines take the first GPUs that the trainer sees. To choose others, set engine.gpus.")


def reserve(gpus: float) -> PlacementGroup:
    """Reserves one engine's GPUs. The reservation lasts while its worker restarts, and moves if its node is lost."""
    reservation: PlacementGroup = ray.util.placement_group([{"GPU": gpus}])
    return reservation


def shortage(engines: int, gpus: float) -> str | None:
    """Returns in words how the free GPUs fall short for so many more engines, or None if they suffice."""
    if not gpus:
        return None
    free = [node.get("GPU", 0) for node in ray._private.state.available_resources_per_node().values()]  # noqa: SLF001
    if sum(int(count / gpus + 1e-9) for count in free) >= engines:  # an engine's GPUs are on one node
        return None
    return (
        f"{engines} engines with {gpus:g} GPUs each need {engines * gpus:g} GPUs, but the cluster has {sum(free):g} "
        f"free (at most {max(free, default=0):g} on one node) of {ray.cluster_resources().get('GPU', 0):g}."
    )


def _wait_for(reservations: list[PlacementGroup], seconds: float) -> list[PlacementGroup]:
    """Waits for reservations, and returns those that have their GPUs. It polls, so that a signal can end the wait."""
    deadline = time.monotonic() + seconds
    while True:
        placed = [each for each in reservations if ray.util.placement_group_table(each)["state"] == "CREATED"]
        if len(placed) == len(reservations) or time.monotonic() > deadline:
            return placed
        time.sleep(_POLL_SECONDS)


def _may_use_cpus(config: EngineConfig) -> bool:
    """Returns whether engines may fall back to CPUs: the config asks for no GPUs, and the cluster has none."""
    return config.gpus_per_replica is None and not config.gpus and not ray.cluster_resources().get("GPU")


def _do_without(config: EngineConfig, lack: str) -> list[PlacementGroup]:
    in_cluster = ray_environment.has_cluster()
    if not _may_use_cpus(config):
        longer = ", or raise engine.gpu_wait_seconds" if in_cluster else ""
        raise EngineFailed(f"{lack} Lower engine.replicas or engine.gpus_per_replica{longer}.")
    if in_cluster:
        _log.warning(
            "The cluster has no GPU, so the engines run on CPUs. Set engine.gpus_per_replica to 0 if that is meant, "
            "or else to the number that each needs, which makes this an error."
        )
    return []

"""Launches the service inside verl's Ray cluster, on GPUs that the trainer leaves."""

import os
from collections.abc import Mapping
from typing import Any

import ray
from omegaconf import DictConfig

from rollout_service.client.launch import launch
from rollout_service.errors import ConfigError, RolloutError
from rollout_service.protocol import Problem
from rollout_service.trainers.verl.options import ROLLOUT, SECTION, AdapterOptions
from rollout_service.trainers.verl.settings import Settings, service_settings, teacher_gpus


class LaunchedService:
    """A service that lives as long as this object's process, or until `close`. `link` is its address, with a token."""

    def __init__(self, config: DictConfig, options: AdapterOptions, run: Mapping[str, Any]) -> None:
        nodes = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
        gpus = 0 if config.trainer.device == "cpu" else spare_gpus(config, options.settings, nodes)
        settings = {**run, **service_settings(config, options.settings, gpus)}
        remote: Any = ray.remote
        self._host = remote(num_cpus=0, num_gpus=gpus)(_Host).remote()
        outcome = ray.get(self._host.start.remote(settings, options.python, len(nodes) > 1))
        if isinstance(outcome, Problem):
            raise outcome.exception()
        self.link: str = outcome

    def close(self) -> None:
        ray.get(self._host.stop.remote())


def spare_gpus(config: DictConfig, given: Settings, nodes: list[int]) -> int:
    """Returns how many GPUs of one node the service takes. `nodes` has the number that each node of the cluster has."""
    if given.get("engine", {}).get("urls"):
        return teacher_gpus(config, given)
    trainer = config.trainer
    rollout = config.actor_rollout_ref.rollout
    left = sorted(nodes, reverse=True)
    for index in range(min(trainer.nnodes, len(left))):
        left[index] -= trainer.n_gpus_per_node
    most = max(left, default=0)
    if rollout.nnodes > 1:
        raise ConfigError(
            f"{ROLLOUT}.nnodes={rollout.nnodes}: a launched service has its engines on one node. "
            f"Run it as a Ray job of its own, and give {SECTION}.url."
        )
    wanted = rollout.n_gpus_per_node + teacher_gpus(config, given) if rollout.nnodes else most
    if most < 1 or wanted > most:
        half = max(max(nodes, default=0) // 2, 1)
        raise ConfigError(
            f"The service's engines need GPUs of their own, and verl's trainer leaves {max(most, 0)} on a node. "
            f"Lower trainer.n_gpus_per_node, for example to {half}"
            + (f", or {ROLLOUT}.n_gpus_per_node." if rollout.nnodes else ".")
        )
    return int(wanted)


class _Host:
    """The actor that holds the service's GPUs in verl's Ray, and is the service's parent."""

    def start(self, settings: Settings, python: str | None, has_other_nodes: bool) -> str | Problem:
        """Returns the service's link, or why it did not start. Ray would wrap an error in one of its own."""
        if gpus := ray.get_gpu_ids():
            settings["engine"]["gpus"] = [int(gpu) for gpu in gpus]
        if has_other_nodes:
            settings["http"] = {"host": ray.util.get_node_ip_address()} | settings.get("http", {})
        # The service starts a Ray of its own, since its environment may have another version. Ray also hides the
        # GPUs from an actor that holds none, and limits its threads.
        for name in list(os.environ):
            if name.startswith("RAY_") or name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"):
                del os.environ[name]
        try:
            self._client = launch(settings, python=python)
        except RolloutError as error:
            return Problem.of(error)
        # Ranks on other nodes cannot read the file of its token.
        return self._client._link.page_link or self._client.url  # noqa: SLF001

    def stop(self) -> None:
        self._client.close()

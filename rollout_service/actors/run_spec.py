"""The settings, files and secrets that every actor of a run is started with."""

import gc
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from ray.util.placement_group import PlacementGroup

from rollout_service.config.engines.kinds import kind_of
from rollout_service.config.paths import relocated
from rollout_service.config.schema import Config
from rollout_service.config.variables import exempt_loopback, unseal
from rollout_service.engines.api import Keys
from rollout_service.engines.engine import EngineSpec
from rollout_service.journal.identity import Identity
from rollout_service.model.architecture import ExpertLayout
from rollout_service.model.files import ModelFiles
from rollout_service.model.tokenizer import hide_torch
from rollout_service.records import Ids
from rollout_service.usercode.shortages import raise_file_limit
from rollout_service.weights.receive.adapter_store import AdapterStore


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """A run's config, with all that the service found out or decided before it started the actors."""

    config: Config
    run_dir: Path
    run_id: str
    identity: Identity
    model: ModelFiles
    tokenizer_copy: Path  # in the run folder, since a trainer may overwrite the model's own
    gpus: float  # for each engine
    reservations: list[PlacementGroup]  # of those GPUs, for the engines that the run starts with
    last_step: float  # infinite, but for --batches
    keep_rejected: bool  # for an export
    keep_failed: bool  # for an export too
    whole_groups: bool  # whether a reward scores a group at once
    keys: dict[str, Keys]  # of attached servers, by kind of engine
    teacher_models: dict[str, ModelFiles]  # by name, of those that have a `model`
    experts: ExpertLayout | None  # if samples are to have routed experts
    working_dir: Path = field(default_factory=Path.cwd)
    environment: dict[str, str] = field(default_factory=dict)  # variables that each actor sets

    def enter_process(self) -> None:
        """Sets up an actor's process: its variables, secrets, limits and logging. Each actor calls it first."""
        os.environ.update(self.environment)
        unseal()
        exempt_loopback()
        raise_file_limit()
        hide_torch()
        logging.basicConfig(format="%(message)s")
        gc.set_threshold(20_000)  # most objects die with their sample, and need no collection

    def config_here(self) -> Config:
        """Returns the config with this node's paths, since Ray copies a job's folder to a different one on each."""
        return relocated(self.config, self.working_dir, Path.cwd())

    def engine_spec(self, index: int, url: str | None, *, decode: Callable[[Ids], str]) -> EngineSpec:
        """Returns the spec of one of the policy's engines. `url` is the server that it attaches to, if any."""
        return EngineSpec(
            config=self.config_here(),
            index=index,
            url=url,
            gpus=self.gpus,
            keys=self.keys[kind_of(self.config.engine)],
            run_id=self.run_id,
            logs=self.run_dir / "logs",
            adapters=AdapterStore(self.run_dir).folder,
            vocabulary=self.model.vocabulary,
            decode=decode,
            experts=self.experts,
            model=self.model,
        )

    def model_here(self) -> ModelFiles:
        """Returns the model with the run's copy of its tokenizer, unless this node does not see the run folder."""
        return replace(self.model, folder=str(self.tokenizer_copy)) if self.tokenizer_copy.is_dir() else self.model

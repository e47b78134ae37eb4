"""What every actor of a run is started with."""

import gc
import logging
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from ray.util.placement_group import PlacementGroup

from rollout_service.config.job_secrets import unseal
from rollout_service.config.paths import relocated
from rollout_service.config.proxies import exempt_loopback
from rollout_service.config.schema import Config
from rollout_service.engines.api import Keys
from rollout_service.journal.identity import Identity
from rollout_service.model.experts import ExpertLayout
from rollout_service.model.files import ModelFiles
from rollout_service.model.tokenizer import hide_torch
from rollout_service.usercode.shortages import raise_file_limit


@dataclass(frozen=True, kw_only=True)
class RunSpec:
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
    keep_failed: bool  # the same
    whole_groups: bool  # whether a reward scores a group at once
    keys: Keys
    teacher_models: dict[str, ModelFiles]  # by name, of those that have a `model`
    experts: ExpertLayout | None  # if samples are to have routed experts
    working_dir: Path = field(default_factory=Path.cwd)
    environment: dict[str, str] = field(default_factory=dict)  # variables

    def enter_process(self) -> None:
        """The first thing that each actor does."""
        os.environ.update(self.environment)
        unseal()
        exempt_loopback()
        raise_file_limit()
        hide_torch()
        logging.basicConfig(format="%(message)s")
        gc.set_threshold(20_000)  # most objects die with their sample, and need no collection

    def config_here(self) -> Config:
        """A Ray job's working directory is copied to each node, not always to the same path."""
        return relocated(self.config, self.working_dir, Path.cwd())

    def model_here(self) -> ModelFiles:
        """The model with the run's copy of its tokenizer, unless this node does not see the run folder."""
        return replace(self.model, folder=str(self.tokenizer_copy)) if self.tokenizer_copy.is_dir() else self.model

"""The settings that a stored run depends on. Any other may change when it resumes."""

import math
from pathlib import Path

from rollout_service.config.schema import Config
from rollout_service.errors import ConfigError

Identity = dict[str, str | int | float | bool | None]
_STALENESS = "batch.max_staleness"


def identity_of(config: Config, model: str, prompts: str, exporting: bool) -> Identity:
    """`model` and `prompts` are fingerprints, so that the files may move."""
    return {
        "model": model,
        "prompts": prompts,
        "whether prompts have weights": config.prompts[0].weight is not None,
        "seed": config.seed,
        "shuffle": config.shuffle,
        "start_step": config.start_step,
        "batch.groups": config.batch.groups,
        "batch.group_size": config.batch.group_size,
        _STALENESS: config.batch.max_staleness,
        "sampling.temperature": config.sampling.temperature,
        "advantage": config.advantage,
        "--batches or --out": exporting,
    }


def check_same_run(stored: Identity, given: Identity, folder: Path) -> None:
    changed = [key for key in stored if key in given and stored[key] != given[key]]
    if _STALENESS in changed and _bound(given) > _bound(stored):
        changed.remove(_STALENESS)  # what met the old bound meets a looser one
    if changed:
        changes = [
            f"{key} (its content differs)" if key in ("model", "prompts") else f"{key} ({stored[key]} to {given[key]})"
            for key in changed
        ]
        raise ConfigError(
            f"The run stored in {folder} cannot go on with a change of {', '.join(changes)}. "
            "Restore the setting, or use a new run_dir."
        )


def _bound(identity: Identity) -> float:
    bound = identity[_STALENESS]
    return math.inf if bound is None else float(bound)

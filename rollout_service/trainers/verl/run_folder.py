"""Ties each of verl's checkpoints to the launched service's run, so that a resume finds the run that it came from."""

from pathlib import Path

import msgspec
from omegaconf import DictConfig

from rollout_service.config.run_folder import new_run_name
from rollout_service.disk import replacing
from rollout_service.errors import ConfigError, describe

_RUNS = "rollout_service"  # in verl's `trainer.default_local_dir`
_POINTER = "rollout_service.json"  # in a checkpoint
_CHECKPOINT = "global_step_"


class RunPointer(msgspec.Struct):
    """The name of a run's folder, and the step at which the run began. This is a stored format."""

    name: str
    start_step: int


def run_to_launch(config: DictConfig, checkpoint: str | None, *, has_own_folder: bool) -> RunPointer:
    """Returns the run of the checkpoint that verl will load, or else a new one that begins where verl does.

    A run is never taken from another `default_local_dir`, since the resume would rewind that experiment's.
    `has_own_folder` means that the user has set the service's `run_dir`.
    """
    if not checkpoint:
        return RunPointer(new_run_name(), 0)
    step = checkpoint.rpartition(_CHECKPOINT)[2]
    if not step.isdecimal():
        raise ConfigError(f"trainer.resume_from_path must end in {_CHECKPOINT} and a number, not be {checkpoint!r}.")
    new = RunPointer(new_run_name(), int(step))
    if config.trainer.val_only:  # it must not rewind the run that it looks at
        return new
    file = pointer_in(checkpoint)
    try:
        stored = msgspec.json.decode(file.read_bytes(), type=RunPointer)
    except FileNotFoundError:  # verl made it without us
        return new
    except (OSError, msgspec.DecodeError) as error:
        raise ConfigError(f"Cannot read {file}: {describe(error)}. Delete it to begin a new run there.") from None
    return stored if has_own_folder or folder_of(config, stored).is_dir() else new


def folder_of(config: DictConfig, run: RunPointer) -> Path:
    return Path(config.trainer.default_local_dir, _RUNS, run.name).absolute()


def pointer_in(checkpoint: str | Path) -> Path:
    return Path(checkpoint, _POINTER)


def save_pointer(config: DictConfig, run: RunPointer, step: int) -> None:
    checkpoint = Path(config.trainer.default_local_dir, f"{_CHECKPOINT}{step}")
    checkpoint.mkdir(parents=True, exist_ok=True)
    with replacing(pointer_in(checkpoint)) as draft:
        draft.write_bytes(msgspec.json.encode(run))

"""Builds and tries the sandbox that an agent's or an environment's settings ask for."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from rollout_service.config.paths import is_pattern, matches
from rollout_service.config.players import PlayerConfig, Sandbox
from rollout_service.config.run_folder import runs_folder
from rollout_service.config.schema import Config
from rollout_service.errors import ConfigError, InfrastructureError
from rollout_service.protocol import token_folder
from rollout_service.sandbox import bubblewrap
from rollout_service.sandbox.folders import lay_out
from rollout_service.sandbox.programs import files_for
from rollout_service.sandbox.workspace import Confinement, Workspace, WorkspaceSpec

TRIAL_SECONDS = 600  # a prefix may have to fetch an image
_WAYS_OUT = (
    "Install bubblewrap (apt install bubblewrap) where user namespaces are allowed, or set `sandbox` to a prefix such "
    "as [docker, run, ...], or say `sandbox: none` to run the model's commands unconfined."
)


def private_paths(config: Config) -> list[Path]:
    """Returns the paths that no command may read: the prompt files, the runs' folders and the service's tokens."""
    paths = [token_folder(), *filter(None, [config.run_dir])]
    paths += [journal.parent for journal in runs_folder().glob("*/journal")]  # earlier runs hold answers too
    for source in [*config.prompts, *config.evaluations]:
        if source.path or (source.dataset and os.path.isdir(source.dataset)):
            path = Path(source.path or source.dataset or "")
            paths += matches(path)[1] if is_pattern(path) else [path]
    return [path.resolve() for path in paths]


def shown_paths(entry: PlayerConfig, command: Sequence[str]) -> set[Path]:
    """Returns all that bubblewrap lets the command read, apart from the episode's own folders. Raises `ConfigError`."""
    readable = {Path(path).absolute() for path in entry.readable}
    for path in readable:
        if not path.exists():
            raise ConfigError(f"readable: there is no {path}.")
        if any(Path(each).resolve().is_relative_to(path.resolve()) for each in ("/tmp", tempfile.gettempdir())):
            raise ConfigError(
                f"readable: {path} holds the run's temporary files, answers included. Name what is needed."
            )
    return files_for(command) | readable


def confinement_of(
    sandbox: Sandbox,
    shown: Collection[Path],
    private: Collection[Path] = (),
    *,
    network: bool,
    secrets: Sequence[str] = (),
) -> Confinement:
    """Builds the confinement for a `sandbox` setting, and tries it once. Raises `ConfigError` if it cannot run here."""
    if sandbox == "none":
        return Confinement(secrets=list(secrets))
    if sandbox == "bubblewrap":
        if not shutil.which(bubblewrap.PROGRAM):
            raise ConfigError(f"sandbox: the model's commands run under bubblewrap, and there is no bwrap. {_WAYS_OUT}")
        confinement = Confinement(mounts=bubblewrap.mounts_of(shown, private), network=network, secrets=list(secrets))
    elif not isinstance(sandbox, list) or not sandbox:
        raise ConfigError("sandbox: expected bubblewrap, none, or the words of a prefix as a list.")
    elif not shutil.which(sandbox[0]):
        raise ConfigError(f"sandbox: there is no program {sandbox[0]!r}.")
    else:
        confinement = Confinement(prefix=sandbox, secrets=list(secrets))
    with tempfile.TemporaryDirectory() as folder:
        lay_out(Path(folder))
        try:
            Workspace(WorkspaceSpec(folder, confinement)).run(["/bin/sh", "-c", ":"], timeout=TRIAL_SECONDS)
        except (InfrastructureError, subprocess.TimeoutExpired) as error:
            raise ConfigError(f"sandbox: {error}. {_WAYS_OUT if confinement.mounts else ''}".strip()) from None
    return confinement

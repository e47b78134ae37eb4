"""Where a run is kept if its config names no folder, and where no run may be kept."""

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from rollout_service.errors import ConfigError

RUNS_VARIABLE = "ROLLOUT_SERVICE_RUNS"


def runs_folder() -> Path:
    """Returns the folder that holds the runs which have no `run_dir`."""
    if chosen := os.environ.get(RUNS_VARIABLE):
        return Path(chosen).expanduser().absolute()
    return (Path.home() if _is_deleted_by_ray(Path.cwd()) else Path.cwd()) / "runs"


def new_run_name() -> str:
    """Returns a name for a run: the time, and a random ending for runs that start in the same second."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


@contextlib.contextmanager
def new_run_folder() -> Iterator[Path]:
    """Makes a folder that is named for the time. It is removed again if the run is refused before it begins."""
    folder = runs_folder() / new_run_name()
    refuse_folders_of_ray({RUNS_VARIABLE: folder})
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise ConfigError(
            f"The run cannot be kept in {folder.parent}: {error.strerror}. Set run_dir, or temporary=true."
        ) from None
    try:
        yield folder
    finally:
        if not any((folder / name).exists() for name in ("journal", "logs")):
            shutil.rmtree(folder, ignore_errors=True)


def refuse_folders_of_ray(outputs: Mapping[str, Path | None]) -> None:
    """Raises `ConfigError` if one of these settings names a folder that would go with the job."""
    for setting, path in outputs.items():
        if path and _is_deleted_by_ray(path.resolve()):
            raise ConfigError(
                f"{setting}: {path} lies in the job's working directory, which Ray deletes. Give an absolute path "
                "outside it, on shared storage if there is any."
            )


def _is_deleted_by_ray(path: Path) -> bool:
    return "/runtime_resources/working_dir_files/" in str(path)

"""The files and folders that a config names."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollout_service.config.schema import Config


def with_absolute_paths(config: Config, folder: Path) -> Config:
    """Inputs are looked for in the working directory, then in `folder`, which holds the config."""

    def find(path: str | Path) -> Path:
        given = Path(os.path.expanduser(path))
        return (folder / given if not os.path.exists(given) and os.path.exists(folder / given) else given).absolute()

    run_dir = config.run_dir and Path(os.path.expanduser(config.run_dir)).absolute()
    return _mapped(config, find).model_copy(update={"run_dir": run_dir})


def relocated(config: Config, old: Path, new: Path) -> Config:
    """For another node, which has under `new` the inputs that were under `old`."""

    def find(path: str | Path) -> Path:
        moved = new / Path(path).relative_to(old) if Path(path).is_relative_to(old) else Path(path)
        return moved if os.path.exists(moved) and not os.path.exists(path) else Path(path)

    return _mapped(config, find)


def _mapped(config: Config, find: Callable[[str | Path], Path]) -> Config:
    def code(name: str) -> str:
        file, _, attribute = name.rpartition(":")
        return f"{find(file)}:{attribute}" if file.endswith(".py") else name

    def folder_or_id(name: str) -> str:
        return str(find(name)) if os.path.isdir(find(name)) else name

    def located(entry: Any) -> Any:
        ways: dict[str, Any] = {"path": find, "dataset": folder_or_id, "function": code, "kind": code}
        return entry.model_copy(
            update={key: way(getattr(entry, key)) for key, way in ways.items() if getattr(entry, key, None)}
        )

    lists = ("prompts", "evaluations", "rewards", "filters")
    update: dict[str, Any] = {key: [located(entry) for entry in getattr(config, key)] for key in lists}
    update |= {key: located(getattr(config, key)) for key in ("engine", "environment") if getattr(config, key)}
    return config.model_copy(update=update | {"model": folder_or_id(config.model)})

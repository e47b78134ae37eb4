"""The files and folders that a config names."""

import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollout_service.config.prompts import PromptsConfig
from rollout_service.config.schema import Config
from rollout_service.config.values import Section


def with_absolute_paths(config: Config, folder: Path) -> Config:
    """Makes the config's paths absolute. Inputs are sought in the working directory, then in the config's `folder`."""

    def find(path: str | Path) -> Path:
        given = Path(os.path.expanduser(path))
        if not _exists(given) and _exists(folder / given):
            return (folder / given).absolute()
        return given.absolute()

    outputs = {"run_dir": config.run_dir, "tensorboard": config.tensorboard}
    absolute = {key: Path(os.path.expanduser(path)).absolute() for key, path in outputs.items() if path}
    return _mapped(config, find).model_copy(update=absolute)


def relocated(config: Config, old: Path, new: Path) -> Config:
    """Returns the config for another node, which has under `new` the inputs that were under `old`."""

    def find(path: str | Path) -> Path:
        moved = new / Path(path).relative_to(old) if Path(path).is_relative_to(old) else Path(path)
        return moved if _exists(moved) and not _exists(Path(path)) else Path(path)

    return _mapped(config, find)


def matches(pattern: Path) -> tuple[Path, list[Path]]:
    """Returns the deepest folder that a glob pattern names outright, and its matches below that folder."""
    folder = next((each for each in (pattern, *pattern.parents) if os.path.isdir(each)), pattern)
    names = glob.glob(str(pattern.relative_to(folder)), root_dir=folder, recursive=True)
    return folder, [folder / name for name in names]


def is_pattern(path: Path) -> bool:
    """Whether the path is a glob pattern, and not a file whose own name has brackets."""
    return glob.has_magic(str(path)) and not os.path.exists(path)


def _exists(path: Path) -> bool:
    return bool(matches(path)[1]) if is_pattern(path) else os.path.exists(path)


def _mapped(config: Config, find: Callable[[str | Path], Path]) -> Config:
    def code(name: str) -> str:
        file, _, attribute = name.rpartition(":")
        return f"{find(file)}:{attribute}" if file.endswith(".py") else name

    def folder_or_id(name: str) -> str:
        return str(find(name)) if os.path.isdir(find(name)) else name

    def script(word: str) -> str:
        """Locates a command's word if it looks like a script. Other words may be names of files only by chance."""
        is_script = word.startswith("./") or word.endswith((".py", ".sh", ".js"))
        return str(find(word)) if is_script and os.path.isfile(find(word)) else word

    def task_folder(template: str) -> str:
        """Locates the part of a folder's template before its first field. Each row fills in the rest."""
        fixed = os.path.dirname(template.partition("{")[0]) if "{" in template else template
        return f"{find(fixed)}{template.removeprefix(fixed)}" if fixed.strip("/") and _exists(find(fixed)) else template

    ways: dict[str, Callable[[Any], object]] = {
        "path": find,
        "dataset": folder_or_id,
        "model": folder_or_id,
        "function": code,
        "kind": code,
        "tools": lambda tools: [code(each) if isinstance(each, str) else located(each) for each in tools],
        "mcp": lambda server: server if isinstance(server, str) else list(map(script, server)),
        "readable": lambda paths: [str(find(path)) for path in paths],
        "workspace": task_folder,
        "verify": lambda verify: verify.model_copy(update={"files": verify.files and task_folder(verify.files)}),
        "command": lambda words: list(map(script, words)),
    }

    def located(section: Section) -> Section:
        paths = {key: way(getattr(section, key)) for key, way in ways.items() if getattr(section, key, None)}
        moved = section.model_copy(update=paths)
        if isinstance(section, PromptsConfig) and isinstance(moved, PromptsConfig) and moved.label != section.label:
            return moved.model_copy(update={"name": section.label})  # as `*.csv` would take its folder's name
        return moved

    update: dict[str, object] = {"model": folder_or_id(config.model)}
    for key in ("engine", "advantage"):
        update[key] = located(getattr(config, key))
    for key in ("prompts", "evaluations", "rewards", "filters", "environment", "agent", "teachers"):
        update[key] = [located(entry) for entry in getattr(config, key)]
    return config.model_copy(update=update)

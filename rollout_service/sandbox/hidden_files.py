"""Lays a row's hidden files over a workspace, and undoes what the policy has planted to run in their place."""

import configparser
import filecmp
import fnmatch
import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

from rollout_service.sandbox.folders import remove, unlock

# Python or pytest loads these by their names, wherever they are.
_HOOKS = (
    "conftest.py",
    "pytest.ini",
    ".pytest.ini",
    "pytest.toml",
    ".pytest.toml",
    "sitecustomize.py",
    "usercustomize.py",
)
_SHARED_SETTINGS = ("pyproject.toml", "setup.cfg", "tox.ini")  # pytest reads a section of each
_OF_THE_RUNNER = sys.stdlib_module_names | {"pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py"}
_MAX_SETTINGS_BYTES = 2**20


def lay_over(workspace: Path, hidden: Path | None, original: Path | None) -> list[str]:
    """Gives the names of the files that were put back as the `original` folder has them, or removed.

    No command may be running in the workspace. A link that the policy has made is never followed.
    """
    unlock(workspace)
    files = dict(_files_in(hidden)) if hidden else {}
    folders = sorted({Path(), *(folder for name in files for folder in name.parents)})
    for folder in folders:
        if (workspace / folder).is_symlink() or not (workspace / folder).is_dir():
            (workspace / folder).unlink(missing_ok=True)
            (workspace / folder).mkdir()
    planted = {*_changed_hooks(workspace, original), *_new_shadows(workspace, original, files, folders)} - files.keys()
    for name in sorted(planted, reverse=True):
        _replace(workspace / name, original / name if original else None)
    for name, source in files.items():
        _replace(workspace / name, source)
    return sorted(str(name) for name in planted if name.name != "__pycache__")


def _files_in(hidden: Path) -> Iterator[tuple[Path, Path]]:
    """Each file's name in the workspace, and where it is now."""
    if hidden.is_file():
        yield Path(hidden.name), hidden
    for folder, _, names in os.walk(hidden, followlinks=True):
        yield from ((Path(folder, name).relative_to(hidden), Path(folder, name)) for name in names)


def _replace(target: Path, source: Path | None) -> None:
    if target.is_dir() and not target.is_symlink():
        remove(target)
    target.unlink(missing_ok=True)
    if source and source.is_file():
        shutil.copy(source, target)


def _changed_hooks(workspace: Path, original: Path | None) -> Iterator[Path]:
    """The files that steer a test run and are not as they were, and all bytecode, which could stand for any source."""
    tests = [word for name in (*_HOOKS, *_SHARED_SETTINGS, "__pycache__") for word in ("-o", "-name", name)][1:]
    for name in _found(workspace, tests):
        ours = original / name if original and (original / name).is_file() else None
        theirs = workspace / name
        if ours and theirs.is_file() and filecmp.cmp(ours, theirs, shallow=False) and not theirs.is_symlink():
            continue
        if name.name not in _SHARED_SETTINGS or _pytest_section(theirs) != (ours and _pytest_section(ours.resolve())):
            yield name
    for name in _found(original, tests) if original else []:
        assert original
        steers = name.name in _HOOKS or (name.name in _SHARED_SETTINGS and _pytest_section((original / name).resolve()))
        if steers and not os.path.lexists(workspace / name) and _is_inside(workspace, name.parent):
            yield name


def _is_inside(workspace: Path, folder: Path) -> bool:
    return (workspace / folder).is_dir() and (workspace / folder).resolve() == workspace / folder


def _found(folder: Path, tests: list[str]) -> list[Path]:
    """Searches with `find`, since Python's own walks recurse, and the policy may have made folders of any depth."""
    command = ["find", ".", "-maxdepth", "12", "(", *tests, ")", "-prune", "-print0"]
    found = subprocess.run(command, cwd=folder, capture_output=True).stdout
    return [Path(os.fsdecode(name)) for name in found.split(b"\0")[:-1]]


def _pytest_section(file: Path) -> object:
    """What a file of several tools' settings tells pytest. One that cannot be read equals no other."""
    if file.is_symlink() or not file.is_file() or file.stat().st_size > _MAX_SETTINGS_BYTES:
        return object()
    try:
        if file.suffix == ".toml":
            return tomllib.loads(file.read_text()).get("tool", {}).get("pytest")
        parser = configparser.RawConfigParser()
        parser.read_string(file.read_text())
        return [dict(parser[name]) for name in ("pytest", "tool:pytest") if name in parser] or None
    except (ValueError, AttributeError, RecursionError, configparser.Error):
        return object()


def _new_shadows(
    workspace: Path, original: Path | None, files: dict[Path, Path], folders: list[Path]
) -> Iterator[Path]:
    """The new files beside hidden ones that Python would import before a hidden module, or before the test runner."""
    for folder in folders:
        hidden_modules = {name.stem for name in files if name.parent == folder and name.suffix == ".py"}
        hidden_modules |= {name.name for name in folders if name.parent == folder and name.name}
        is_package = bool(folder.name and original and (original / folder / "__init__.py").exists())
        taken = hidden_modules if is_package else hidden_modules | _OF_THE_RUNNER
        if not folder.name or fnmatch.fnmatch(folder.name, "*test*"):
            taken = taken | {"__init__"}
        for entry in (workspace / folder).iterdir():
            name = folder / entry.name
            if name in folders or (original and os.path.lexists(original / name)):
                continue
            is_module = entry.suffix in (".py", ".pyc", ".so") or any(entry.glob("__init__.*"))
            if (is_module and entry.name.partition(".")[0] in taken) or entry.suffix in (".dist-info", ".egg-info"):
                yield name

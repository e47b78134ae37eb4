"""Copies a row's hidden files into a workspace, and undoes what the policy has planted to run in their place."""

import configparser
import contextlib
import filecmp
import fnmatch
import glob
import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollout_service.sandbox.folders import remove

TEST_FILES = ("test_*.py", "*_test.py")  # which pytest collects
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
_DEPTH = "12"  # how deep folders are searched, so that every path is short enough to open


def lay_over(workspace: Path, files: dict[Path, Path], original: Path | None, *, collects_tests: bool) -> list[str]:
    """Copies the hidden `files` into the workspace, and returns the names of the planted files that it undid.

    A planted file is put back as the `original` folder has it, or removed. `collects_tests` says that the runner
    imports any file with a test's name, so that those are put back too. No command may be running in the workspace. A
    link that the policy has made is never followed.
    """
    folders = sorted({Path(), *(folder for name in files for folder in name.parents)})
    for folder in folders:
        if os.path.islink(workspace / folder) or not os.path.isdir(workspace / folder):
            (workspace / folder).unlink(missing_ok=True)
            (workspace / folder).mkdir()
        _unlock(workspace / folder)
    # Bytecode could stand for any source.
    bytecode = ["-name", "__pycache__", "-prune", "-exec", "rm", "-rf", "{}", "+"]
    subprocess.run(["find", ".", "-maxdepth", _DEPTH, *bytecode], cwd=workspace, capture_output=True)
    hooks = (*_HOOKS, *TEST_FILES) if collects_tests else _HOOKS
    planted = {*_changed_hooks(workspace, original, hooks), *_new_shadows(workspace, original, files, folders)}
    planted -= files.keys() | set(folders)
    for name in sorted(planted, reverse=True):
        _replace(workspace / name, original / name if original else None)
    for name, source in files.items():
        _replace(workspace / name, source)
    return sorted(map(str, planted))


def files_in(hidden: Path | None) -> dict[Path, Path]:
    """Maps each hidden file's name in the workspace to its path in the task."""
    if not hidden or hidden.is_file():
        return {Path(hidden.name): hidden} if hidden else {}
    paths = (Path(folder, name) for folder, _, names in os.walk(hidden, followlinks=True) for name in names)
    return {path.relative_to(hidden): path for path in paths if path.parent.name != "__pycache__"}


def _unlock(folder: Path) -> None:
    """Gives the owner all rights to one folder. Other modes stay, since a test may look at them."""
    folder.chmod(folder.stat().st_mode | 0o700)


def _replace(target: Path, source: Path | None) -> None:
    _unlock(target.parent)
    if os.path.isdir(target) and not target.is_symlink():
        remove(target)
    target.unlink(missing_ok=True)
    if source and os.path.isfile(source):
        shutil.copy(source, target)


def _changed_hooks(workspace: Path, original: Path | None, hooks: Sequence[str]) -> Iterator[Path]:
    """Yields the files that configure a test run, such as conftest.py, and that differ from the original's."""
    tests = [word for name in (*hooks, *_SHARED_SETTINGS) for word in ("-o", "-name", name)][1:]
    were = set(_found(original, tests)) if original else set()
    for name in were.union(_found(workspace, tests)):
        ours = original / name if original and name in were else None
        if not _is_inside(workspace, name.parent) or (ours and _is_same(ours, workspace / name)):
            continue
        if name.name not in _SHARED_SETTINGS or _pytest_section(workspace / name) != (ours and _pytest_section(ours)):
            yield name


def _is_same(ours: Path, theirs: Path) -> bool:
    with contextlib.suppress(OSError):
        if ours.is_symlink() or theirs.is_symlink():
            return ours.readlink() == theirs.readlink()
        return ours.is_dir() or filecmp.cmp(ours, theirs, shallow=False)
    return False


def _is_inside(workspace: Path, folder: Path) -> bool:
    return os.path.isdir(workspace / folder) and os.path.realpath(workspace / folder) == str(workspace / folder)


def _found(folder: Path, tests: list[str]) -> list[Path]:
    """Lists files with `find`, since Python's own walks recurse, and the policy may have made folders of any depth."""
    command = ["find", ".", "-maxdepth", _DEPTH, "(", *tests, ")", "-prune", "-print0"]
    found = subprocess.run(command, cwd=folder, capture_output=True).stdout
    return [Path(os.fsdecode(name)) for name in found.split(b"\0")[:-1]]


def _pytest_section(file: Path) -> object:
    """Returns pytest's section of a shared settings file. An unreadable file gives a value that equals no other."""
    if not os.path.lexists(file):
        return None
    try:
        if file.is_symlink() or not file.is_file() or file.stat().st_size > _MAX_SETTINGS_BYTES:
            return object()
        if file.suffix == ".toml":
            return tomllib.loads(file.read_text()).get("tool", {}).get("pytest")
        parser = configparser.RawConfigParser()
        parser.read_string(file.read_text())
        return [dict(parser[name]) for name in ("pytest", "tool:pytest") if name in parser] or None
    except (OSError, ValueError, AttributeError, RecursionError, configparser.Error):
        return object()


def _new_shadows(
    workspace: Path, original: Path | None, files: dict[Path, Path], folders: list[Path]
) -> Iterator[Path]:
    """Yields the new files that Python would import in place of a hidden module, or of the test runner."""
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
            is_module = entry.suffix in (".py", ".pyc", ".so") or bool(glob.glob("__init__.*", root_dir=entry))
            if (is_module and entry.name.partition(".")[0] in taken) or entry.suffix in (".dist-info", ".egg-info"):
                yield name

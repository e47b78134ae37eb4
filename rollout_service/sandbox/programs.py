"""Finds the files that programs need in order to run, so that a sandbox can show those and no others."""

import ast
import contextlib
import itertools
import json
import os
import shutil
import sys
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path

_SYSTEM = ("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/nix/store", "/sys/devices/system/cpu")
# The parts of an installation, such as a virtual environment. Not `share`, which in ~/.local is a user's own.
_INSTALLED = ("bin", "lib", "lib64", "libexec", "include", "pyvenv.cfg")
_OF_CONDA = ("share", "ssl", "etc")


def files_for(command: Sequence[str]) -> set[Path]:
    """Returns the paths that a command needs: system folders, PATH's programs, Python, and all that it imports."""
    system = {*map(Path, _SYSTEM), *(each for each in Path("/usr").iterdir() if each.name != "src")}
    found = _Programs(system)
    found.add(Path(sys.executable))
    for folder in map(Path, os.get_exec_path()):
        if folder.is_absolute() and folder.is_dir() and not folder.is_relative_to("/usr"):
            found.add_folder(folder)
    named = [Path(word) for word in command if os.path.isabs(word) and os.path.isfile(word)]
    if command and (program := shutil.which(command[0])):
        named.append(Path(program).absolute())
    for file in named:
        found.add(file)
    roots = [*(file.resolve().parent for file in named), *_import_roots(found.paths)]
    modules = [name for file in named for name in _imports_of(file)]
    if module := module_of(command):
        modules.append(module)
        roots.append(Path.cwd())
    paths = found.paths | _imported(modules, roots)
    # systemd keeps the file that this one links to outside /etc.
    return {path for path in [*paths, Path("/etc/resolv.conf").resolve()] if os.path.exists(path)}


def module_of(command: Sequence[str]) -> str | None:
    """Returns the NAME of a command `python -m NAME`, or None for any other command."""
    if command and Path(command[0]).name.startswith("python"):
        return next((name for flag, name in itertools.pairwise(command) if flag == "-m"), None)
    return None


class _Programs:
    """Collects programs, with their interpreters and the installations that they are part of."""

    def __init__(self, system: set[Path]) -> None:
        self.paths = set(system)
        self._seen: set[Path] = set()

    def add_folder(self, folder: Path) -> None:
        """Adds the programs of a folder on PATH."""
        if folder.name == "shims":  # of pyenv or the like, which look for the real programs beside it
            self.paths.add(folder.parent)
            return
        with contextlib.suppress(OSError):
            for file in folder.iterdir():
                if file.is_file() and os.access(file, os.X_OK):
                    self.add(file)

    def add(self, file: Path) -> None:
        if file in self._seen:
            return
        self._seen.add(file)
        self.paths.add(file)
        if modules := [folder for folder in file.parents if folder.name == "node_modules"]:
            self.paths.add(modules[-1])
        elif file.parent.name == "bin":
            self._add_installation(file.parent.parent)
        elif file.suffix in (".js", ".mjs", ".cjs"):
            self.paths |= {file.with_name("node_modules"), file.with_name("package.json")}
        if file.is_symlink():
            self.add(Path(os.path.normpath(file.parent / file.readlink())))
        self.add(file.resolve())
        if interpreter := _shebang_of(file):
            self.add(Path(interpreter[0]))

    def _add_installation(self, prefix: Path) -> None:
        if prefix in self._seen:
            return
        self._seen.add(prefix)
        parts = _INSTALLED + _OF_CONDA if (prefix / "conda-meta").is_dir() else _INSTALLED
        self.paths.update(prefix / part for part in parts)
        with contextlib.suppress(OSError):
            for line in (prefix / "pyvenv.cfg").read_text().splitlines():
                if line.startswith("home = "):
                    self._add_installation(Path(line.removeprefix("home = ")).parent)


def _shebang_of(file: Path) -> list[str]:
    with contextlib.suppress(OSError), file.open("rb") as opened:
        line = opened.readline(256)
        if line.startswith((b"#!/", b"#! /")):
            return os.fsdecode(line[2:]).split()
    return []


def _import_roots(paths: set[Path]) -> Iterator[Path]:
    """Yields the folders where Python finds modules outside its installations: PYTHONPATH and editable installs."""
    yield from filter(Path.is_absolute, map(Path, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    for lib in (path for path in paths if path.name == "lib"):
        for file in lib.glob("python*/*-packages/*.dist-info/direct_url.json"):
            origin = json.loads(file.read_bytes())
            if origin.get("dir_info", {}).get("editable"):
                project = Path(urllib.parse.unquote(urllib.parse.urlsplit(origin["url"]).path))
                yield from (project, project / "src")


def _imported(modules: list[str], roots: list[Path]) -> set[Path]:
    """Returns the files and packages under `roots` of these modules, and of all that they import."""
    found: set[Path] = set()
    seen: set[str] = set()
    while modules:
        if (module := modules.pop()) in seen:
            continue
        seen.add(module)
        for path in {_located(module, root) for root in set(roots)} - found:
            if path:
                found.add(path)
                for file in path.rglob("*.py") if path.is_dir() else [path]:
                    modules += _imports_of(file)
    return found


def _located(module: str, folder: Path) -> Path | None:
    for name in module.split("."):
        if (folder / name / "__init__.py").is_file():
            return folder / name
        if (folder / f"{name}.py").is_file():
            return folder / f"{name}.py"
        folder /= name  # a namespace package, or only a folder of data with the same name
    return None


def _imports_of(file: Path) -> Iterator[str]:
    if file.suffix != ".py" and "python" not in " ".join(_shebang_of(file)):
        return
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # the command will say so itself
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)

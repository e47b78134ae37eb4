"""From an agent's or an environment's settings to its sandbox, and from a row to its folders."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from rollout_service import wire
from rollout_service.config.paths import is_pattern, matches
from rollout_service.config.players import PlayerConfig, Sandbox
from rollout_service.config.prompts import PromptsConfig
from rollout_service.config.schema import Config
from rollout_service.errors import ConfigError, shorten
from rollout_service.prompts.fields import filled_path
from rollout_service.prompts.images import folder_of_images
from rollout_service.prompts.values import BadRow
from rollout_service.protocol import token_folder
from rollout_service.sandbox import bubblewrap
from rollout_service.sandbox.folders import lay_out
from rollout_service.sandbox.programs import files_for
from rollout_service.sandbox.workspace import Confinement, Workspace, WorkspaceSpec, command_line

_WAYS_OUT = (
    "Install bubblewrap (apt install bubblewrap) where user namespaces are allowed, or set `sandbox` to a prefix such "
    "as [docker, run, ...], or say `sandbox: none` to run the model's commands unconfined."
)


class RowFolders(NamedTuple):
    """What a row's workspace is copied from, and its hidden files."""

    original: Path | None
    hidden: Path | None


def private_paths(config: Config) -> list[Path]:
    """The prompt files, the run folder and the tokens, which no command may read."""
    paths = [token_folder(), *filter(None, [config.run_dir])]
    for source in [*config.prompts, *config.evaluations]:
        if source.path or (source.dataset and os.path.isdir(source.dataset)):
            path = Path(source.path or source.dataset or "")
            paths += matches(path)[1] if is_pattern(path) else [path]
    return [path.resolve() for path in paths]


def shown_paths(entry: PlayerConfig, command: Sequence[str]) -> set[Path]:
    """All that bubblewrap lets the command read, apart from the episode's own folders. Raises `ConfigError`."""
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
    """Tries the sandbox once. Raises `ConfigError` if it cannot run here."""
    if sandbox != "bubblewrap":
        if sandbox != "none" and (isinstance(sandbox, str) or not sandbox):
            raise ConfigError("sandbox: expected bubblewrap, none, or the words of a prefix as a list.")
        prefix = [] if sandbox == "none" else list(sandbox)
        if prefix and not shutil.which(prefix[0]):
            raise ConfigError(f"sandbox: there is no program {prefix[0]!r}.")
        return Confinement(prefix=prefix, secrets=list(secrets))
    if not shutil.which(bubblewrap.PROGRAM):
        raise ConfigError(f"sandbox: the model's commands run under bubblewrap, and there is no bwrap. {_WAYS_OUT}")
    confinement = Confinement(mounts=bubblewrap.mounts_of(shown, private), network=network, secrets=list(secrets))
    with tempfile.TemporaryDirectory() as folder:
        lay_out(Path(folder))
        words, variables = command_line(Workspace(WorkspaceSpec(folder, confinement)), ["/bin/sh", "-c", ":"])
        tried = subprocess.run(words, env=variables, capture_output=True, text=True, errors="replace")
    if tried.returncode:
        raise ConfigError(f"sandbox: bubblewrap cannot run here: {shorten(tried.stderr.strip(), 300)}. {_WAYS_OUT}")
    return confinement


def folders_of(entry: PlayerConfig, row: bytes, source: PromptsConfig, shown: Collection[Path]) -> RowFolders:
    """The row's folders, with links resolved. `shown` are the real paths that commands can read. Raises `BadRow`."""
    files = entry.verify.files if entry.verify else None
    if not entry.workspace and not files:
        return RowFolders(None, None)
    fields = wire.decode_row(row).metadata
    original = _located(entry.workspace, fields, source, setting="workspace") if entry.workspace else None
    hidden = _located(files, fields, source, setting="verify.files") if files else None
    if original and not original.is_dir():
        raise BadRow(f"its workspace, {original}, is not a folder")
    if hidden and (open_to_all := next((p for p in (hidden, *hidden.parents) if p in shown), None)):
        raise BadRow(f"its hidden files, {hidden}, lie in {open_to_all}, which commands can read. Move them")
    if hidden and hidden == original:
        raise BadRow(f"its hidden files, {hidden}, are its workspace. Move them")
    return RowFolders(original, hidden)


def check_apart(rows: Iterable[RowFolders]) -> None:
    """Raises `ConfigError` if a workspace holds hidden files other than its own row's, which its copy leaves out."""
    hidden_of: dict[Path | None, set[Path | None]] = {}
    for original, hidden in rows:
        hidden_of.setdefault(original, set()).add(hidden)
    for hidden in filter(None, set[Path | None]().union(*hidden_of.values())):
        for folder in (hidden, *hidden.parents):
            if hidden_of.get(folder, {hidden}) != {hidden}:
                raise ConfigError(f"verify.files: {hidden} lies in another row's workspace, {folder}. Move it.")


def _located(template: str, fields: dict[str, object], source: PromptsConfig, *, setting: str) -> Path:
    """A relative path is looked for beside the prompt file, and then in the working directory."""
    given = os.path.expanduser(filled_path(template, fields, setting=setting))
    places = [folder_of_images(source) / given, Path(given).absolute()]
    if not (path := next(filter(os.path.exists, places), None)):
        raise BadRow(f"there is no {shorten(repr(given), 200)} for {setting}, beside the prompts or in {Path.cwd()}")
    return path.resolve()

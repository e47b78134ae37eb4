"""Builds the sandbox that an agent or an environment asks for, and opens and verifies each episode's workspace."""

import asyncio
import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from rollout_service.config.paths import is_pattern, matches
from rollout_service.config.players import PlayerConfig, Sandbox
from rollout_service.config.prompts import PromptsConfig
from rollout_service.config.run_folder import runs_folder
from rollout_service.config.schema import Config
from rollout_service.errors import ConfigError, InfrastructureError, describe
from rollout_service.prompts.values import BadRow
from rollout_service.protocol import token_folder
from rollout_service.sandbox import bubblewrap
from rollout_service.sandbox.folders import EpisodeFolders, bytes_in, lay_out, remove, was_cleaned
from rollout_service.sandbox.programs import files_for
from rollout_service.sandbox.tasks import RowTask, task_of
from rollout_service.sandbox.verification import Verification, verify
from rollout_service.sandbox.workspace import Confinement, Workspace, WorkspaceSpec, end_commands
from rollout_service.usercode.shortages import shortage_monitor

T = TypeVar("T")
COPIES_AT_ONCE = 4
# Test runs that had to share the cores with many more would time out, and the policy would be blamed.
VERIFICATIONS_AT_ONCE = max(2 * (os.cpu_count() or 1), 8)
TRIAL_SECONDS = 600  # a prefix may have to fetch an image
_WAYS_OUT = (
    "Install bubblewrap (apt install bubblewrap) where user namespaces are allowed, or set `sandbox` to a prefix such "
    "as [docker, run, ...], or say `sandbox: none` to run the model's commands unconfined."
)


@dataclass(frozen=True)
class OpenWorkspace:
    """One episode's workspace, as its worker knows it. Users' code is sent only the `spec`."""

    spec: WorkspaceSpec
    task: RowTask


class WorkspaceLost(Exception):
    """The temporary folder was cleaned during the episode, which has to begin again."""


class Sandboxes:
    """The sandboxes of one agent or environment. The constructor tries them, and raises `ConfigError`.

    `commands` are those that the service itself starts for it, whose programs must be usable.
    """

    def __init__(self, config: Config, entry: PlayerConfig, commands: Sequence[Sequence[str]]) -> None:
        self._entry = entry
        self.private = private_paths(config)
        self.for_the_policy, shown = self._confinement(commands, network=entry.has_network)
        self.task_of = functools.partial(task_of, entry, shown={path.resolve() for path in shown}, private=self.private)
        if entry.verify:
            program = entry.verify.command[0]
            is_installed = "{" not in program and (os.path.isabs(program) or "/" not in program)
            if isinstance(entry.sandbox, str) and is_installed and not shutil.which(program):
                raise ConfigError(f"verify.command: there is no program {program!r}.")
            self.for_verify = self._confinement([entry.verify.command], network=entry.verify.network)[0]

    def _confinement(self, commands: Sequence[Sequence[str]], *, network: bool) -> tuple[Confinement, set[Path]]:
        entry = self._entry
        shown: set[Path] = set()
        if entry.sandbox == "bubblewrap":
            shown = shown.union(*(_shown_paths(entry, command) for command in commands or [[]]))
        return confinement_of(entry.sandbox, shown, self.private, network=network, secrets=entry.env), shown


class Workspaces:
    """The workspaces of one agent's or environment's episodes. Its methods raise `InfrastructureError`."""

    def __init__(self, config: Config, entry: PlayerConfig) -> None:
        self._config = config
        self._entry = entry
        self._folders: EpisodeFolders | None = None
        self._copiers = ThreadPoolExecutor(COPIES_AT_ONCE, "workspace")
        self._verifiers = ThreadPoolExecutor(VERIFICATIONS_AT_ONCE, "verify")
        self._removals: set[asyncio.Task[None]] = set()
        self.verify_seconds = (entry.verify and entry.verify.timeout_seconds) or config.budget.stall_seconds / 4

    @property
    def are_used(self) -> bool:
        """Whether episodes get a workspace, once `start` has returned."""
        return self._folders is not None

    async def start(self, commands: Sequence[Sequence[str]], *, takes_workspace: bool) -> None:
        """Tries the sandbox, if episodes need one. Raises `ConfigError`. It may be called again."""
        if not self._folders and needs_workspace(self._entry, commands, takes_workspace=takes_workspace):
            self._sandboxes = await asyncio.to_thread(Sandboxes, self._config, self._entry, commands)
            try:
                self._folders = await asyncio.to_thread(EpisodeFolders)
            except OSError as error:
                raise ConfigError(
                    f"No workspace can be made: {describe(error)}. Set TMPDIR to a disk with space."
                ) from None

    @contextlib.asynccontextmanager
    async def open(self, row: bytes, source: PromptsConfig) -> AsyncIterator[OpenWorkspace | None]:
        """Yields a copy of the row's folder, if one is needed. Afterwards it ends its commands and removes it."""
        if not self._folders:
            yield None
            return
        making = asyncio.create_task(self._in(self._copiers, functools.partial(self._make, self._folders, row, source)))
        try:
            yield await asyncio.shield(making)
        finally:
            removal = asyncio.create_task(self._remove(making))
            self._removals.add(removal)
            removal.add_done_callback(self._removals.discard)

    async def verify(self, workspace: OpenWorkspace) -> Verification:
        """Ends the episode's commands, and runs `verify`."""
        spec = WorkspaceSpec(workspace.spec.folder, self._sandboxes.for_verify)
        return await self._in(self._verifiers, functools.partial(verify, spec, workspace.task, self.verify_seconds))

    @contextlib.asynccontextmanager
    async def watching(self, workspace: OpenWorkspace | None) -> AsyncIterator[None]:
        """Checks that the machine did not spoil the episode and the `verify` that run in this block.

        Raises `WorkspaceLost`, or `InfrastructureError` after a shortage.
        """
        began = time.monotonic()
        try:
            yield
        except Exception:
            if workspace and was_cleaned(Path(workspace.spec.folder)):
                raise WorkspaceLost from None
            raise
        if not workspace:
            return
        folder = Path(workspace.spec.folder)
        if was_cleaned(folder):
            raise WorkspaceLost
        if shortage := shortage_monitor().since(began):
            used = shortage.used_bytes
            if not used or await self._in(self._copiers, functools.partial(bytes_in, folder)) < used / 2:
                raise InfrastructureError(shortage.message)  # or else the policy has filled the disk itself

    async def close(self) -> None:
        if self._removals:
            await asyncio.wait(self._removals)
        if folders := self._folders:
            self._folders = None
            await asyncio.to_thread(folders.close)

    def _make(self, episodes: EpisodeFolders, row: bytes, source: PromptsConfig) -> OpenWorkspace:
        task = self._sandboxes.task_of(row, source)
        folder = episodes.make(task.original, [*self._sandboxes.private, *filter(None, [task.hidden])])
        return OpenWorkspace(WorkspaceSpec(str(folder), self._sandboxes.for_the_policy), task)

    async def _remove(self, making: asyncio.Task[OpenWorkspace]) -> None:
        def run(folder: Path) -> None:
            for phase in ("playing", "verifying"):
                end_commands(folder, phase)
            remove(folder)

        with contextlib.suppress(InfrastructureError):  # the episode has been told
            await self._in(self._copiers, functools.partial(run, Path((await making).spec.folder)))

    async def _in(self, threads: ThreadPoolExecutor, call: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, call)
        except BadRow as error:
            raise InfrastructureError(f"the row cannot be played: {error}") from None
        except OSError as error:
            raise InfrastructureError(f"the workspace cannot be used: {describe(error)}") from None


def needs_workspace(entry: PlayerConfig, commands: Sequence[Sequence[str]], *, takes_workspace: bool) -> bool:
    """Whether episodes need a workspace, and so a sandbox."""
    return bool(commands or takes_workspace or entry.workspace or entry.verify)


def private_paths(config: Config) -> list[Path]:
    """Returns the paths that no command may read: the prompt files, the runs' folders and the service's tokens."""
    paths = [token_folder(), *filter(None, [config.run_dir])]
    paths += [journal.parent for journal in runs_folder().glob("*/journal")]  # earlier runs hold answers too
    for source in [*config.prompts, *config.evaluations]:
        if source.path or (source.dataset and os.path.isdir(source.dataset)):
            path = Path(source.path or source.dataset or "")
            paths += matches(path)[1] if is_pattern(path) else [path]
    return [path.resolve() for path in paths]


def _shown_paths(entry: PlayerConfig, command: Sequence[str]) -> set[Path]:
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

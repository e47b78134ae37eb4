"""Finds and checks a row's task: the folder to copy, the hidden files, and the command that verifies it."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rollout_service import wire
from rollout_service.config.players import PlayerConfig
from rollout_service.config.prompts import PromptsConfig
from rollout_service.errors import ConfigError, shorten
from rollout_service.prompts.fields import field_in, filled_word
from rollout_service.prompts.images import folder_of_images
from rollout_service.prompts.values import BadRow

SCORE_FILE = "{score_file}"
_READS_CODE = re.compile(r"(ba|da|z)?sh|python[\d.]*")


class RowTask(NamedTuple):
    """One row's workspace and hidden files, with links resolved, and the words of its `verify` command."""

    original: Path | None
    hidden: Path | None
    command: tuple[str, ...]


def task_of(
    entry: PlayerConfig, row: bytes, source: PromptsConfig, *, shown: Collection[Path], private: Collection[Path]
) -> RowTask:
    """Returns the row's task, or raises `BadRow`. `shown` are the real paths that commands can read."""
    decoded = wire.decode_row(row)
    fields = {"answer": decoded.answer, **decoded.metadata}
    files = entry.verify.files if entry.verify else None
    original = _located(entry.workspace, fields, source, setting="workspace") if entry.workspace else None
    hidden = _located(files, fields, source, setting="verify.files") if files else None
    if hidden and (open_to_all := _folder_among(shown, hidden)):
        raise BadRow(f"its hidden files, {hidden}, lie in {open_to_all}, which commands can read. Move them")
    if original:
        if hidden == original:
            raise BadRow(f"its hidden files, {hidden}, are its workspace. Move them")
        _check_copy(original, shown, [*private, *filter(None, [hidden])])
    command = tuple(_filled(entry.verify.command, fields)) if entry.verify else ()
    is_in_the_workspace = command and "/" in command[0] and not os.path.isabs(command[0])
    if is_in_the_workspace and not any(_has(folder, command[0]) for folder in (original, hidden) if folder):
        raise BadRow(f"neither its workspace nor its hidden files have {command[0]}, for verify.command")
    return RowTask(original, hidden, command)


def check_apart(tasks: Iterable[RowTask]) -> None:
    """Raises `ConfigError` if a workspace holds hidden files other than its own row's, which its copy leaves out."""
    hidden_of: dict[Path | None, set[Path | None]] = {}
    for task in tasks:
        hidden_of.setdefault(task.original, set()).add(task.hidden)
    for hidden in filter(None, set[Path | None]().union(*hidden_of.values())):
        for folder in (hidden, *hidden.parents):
            if hidden_of.get(folder, {hidden}) != {hidden}:
                raise ConfigError(f"verify.files: {hidden} lies in another row's workspace, {folder}. Move it.")


def is_code(words: Sequence[str], index: int) -> bool:
    """Whether the word at this index is code, as it follows the `-c` of a shell or of Python."""
    return index >= 2 and bool(
        _READS_CODE.fullmatch(Path(words[index - 2]).name) and re.fullmatch(r"-\w*c", words[index - 1])
    )


def _located(template: str, fields: dict[str, object], source: PromptsConfig, *, setting: str) -> Path:
    """Looks for a relative path beside the prompt file, and then in the working directory."""
    given = os.path.expanduser(filled_word(template, fields, setting=setting))
    candidates = [folder_of_images(source) / given, Path(given).absolute()]
    if not (path := next(filter(os.path.exists, candidates), None)):
        raise BadRow(f"there is no {shorten(repr(given), 200)} for {setting}, beside the prompts or in {Path.cwd()}")
    return path.resolve()


def _filled(words: Sequence[str], fields: dict[str, object]) -> Iterator[str]:
    """Fills the row's fields into a command's words, but not into code. A list gives a word for each item."""
    fields = fields | {SCORE_FILE.strip("{}"): SCORE_FILE}
    for index, word in enumerate(words):
        whole = re.fullmatch(r"\{([A-Za-z_][\w.]*)\}", word)
        if is_code(words, index):
            yield word
        elif whole and isinstance(items := field_in(fields, whole[1], setting="verify.command"), list):
            yield from map(str, items)
        else:
            yield filled_word(word, fields, setting="verify.command")


def _has(folder: Path, name: str) -> bool:
    return (folder / name).exists() if folder.is_dir() else folder.name == os.path.normpath(name)


def _folder_among(folders: Collection[Path], path: Path) -> Path | None:
    return next((each for each in (path, *path.parents) if each in folders), None)


def _check_copy(original: Path, shown: Collection[Path], left_out: Iterable[Path]) -> None:
    """Refuses a folder whose copy would not work, or would give away what it leaves out."""
    if not original.is_dir():
        raise BadRow(f"its workspace, {original}, is not a folder")
    if (original / ".git").is_file():
        raise BadRow(f"its workspace, {original}, is a git worktree or submodule, whose copy has no history. Clone it")
    for link in (Path(entry) for entry in os.scandir(original) if entry.is_symlink() and os.path.exists(entry)):
        if not _folder_among({original}, link.resolve()) and not _folder_among(shown, link.resolve()):
            raise BadRow(f"{link} is a link out of its workspace. Put the file itself there, as `cp -L` does")
    for path in left_out:
        if original in path.parents and _is_in_git(original, path):
            raise BadRow(f"git would show {path} to the policy, since its workspace's repository has it. Move it")
    if commit := _git(original, "log", "--all", "--reflog", "--max-count=1", "--format=%h", "--not", "HEAD"):
        raise BadRow(
            f"git would show the policy a commit that {original} has not checked out, {commit}, which may hold the "
            "fix. Make a branch there, and use what `git clone --no-local --single-branch --no-tags` makes of it"
        )


def _is_in_git(repository: Path, path: Path) -> bool:
    questions = (["ls-files"], ["log", "--all", "--max-count=1", "--format=%h"])
    return any(_git(repository, *each, "--", str(path)) for each in questions)


@functools.cache
def _git(repository: Path, *words: str) -> str:
    """Runs git in a folder and returns its output, or "" if the folder is no repository."""
    if not (repository / ".git").is_dir() or not shutil.which("git"):
        return ""
    git = ["git", "-c", "safe.directory=*", "--literal-pathspecs", "-C", str(repository)]
    return subprocess.run([*git, *words], capture_output=True, text=True, errors="replace").stdout.strip()

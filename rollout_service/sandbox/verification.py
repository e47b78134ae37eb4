"""Runs `verify` in a workspace whose episode has ended, and reads the result."""

import contextlib
import json
import os
import secrets
import stat
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from rollout_service.sandbox import bubblewrap
from rollout_service.sandbox.hidden_files import TEST_FILES, files_in, lay_over
from rollout_service.sandbox.tasks import SCORE_FILE, RowTask
from rollout_service.sandbox.workspace import WRITABLE, Workspace, WorkspaceSpec, end_commands

NOTE_CHARACTERS = 2000  # of the output: the last
_READ_BYTES = 2**26  # of a score or a report
_ONE_STREAM = ("/bin/sh", "-c", 'exec "$@" 2>&1', "sh")


@dataclass(frozen=True)
class Verification:
    """The result of `verify`. Its `score` is 1 or 0, or whatever JSON the command wrote."""

    score: object
    note: str
    timed_out: bool = False


def verify(spec: WorkspaceSpec, task: RowTask, seconds: float) -> Verification:
    """Ends the episode's commands, lays the hidden files over its workspace, and runs the task's command there."""
    workspace = _handed_over(spec)
    after_pytest = _place_of_pytests_flags(task.command)
    hidden = files_in(task.hidden)
    hidden_tests = {name.stem for name in hidden if any(map(name.match, TEST_FILES))}
    put_back = lay_over(workspace.path, hidden, task.original, collects_tests=bool(after_pytest and hidden_tests))
    remarks = [f"These were put back as the task has them: {', '.join(put_back)[:300]}"] if put_back else []
    # Where a prefix mounts the workspace is not known, but the command starts there.
    inside = "." if spec.confinement.prefix else bubblewrap.WORKSPACE if spec.confinement.mounts else workspace.path
    score_file, report_file = (f".{name}-{secrets.token_hex(8)}" for name in ("score", "report"))
    words = [word.replace(SCORE_FILE, f"{inside}/{score_file}") for word in task.command]
    if after_pytest:
        words.insert(after_pytest, f"--junitxml={inside}/{report_file}")
    try:
        done = workspace.run([*_ONE_STREAM, *words], timeout=seconds)
    except subprocess.TimeoutExpired as error:
        return Verification(0.0, _note(error.output, remarks), timed_out=True)
    score: object = float(done.returncode == 0)
    if (written := _read(workspace.path / score_file)) is not None:
        try:
            score = json.loads(written)
        except (ValueError, RecursionError):
            score = written
    elif score and after_pytest and not _shows_a_pass(_read(workspace.path / report_file) or "", hidden_tests):
        score = 0.0
        remarks.append("pytest exited with 0, but its report does not show that the hidden tests ran and passed.")
    return Verification(score, _note(done.stdout, remarks))


def _handed_over(spec: WorkspaceSpec) -> Workspace:
    """The episode's workspace with a new HOME and /tmp, where the policy has left nothing."""
    folder = Path(spec.folder)
    end_commands(folder, "playing")
    for name in WRITABLE:
        if (name != "workspace" or (folder / name).is_symlink()) and os.path.lexists(folder / name):
            (folder / name).rename(folder / f"old-{name}")
        (folder / name).mkdir(exist_ok=True)
    (folder / "verifying").mkdir()
    return Workspace(WorkspaceSpec(spec.folder, spec.confinement, "verifying"))


def _place_of_pytests_flags(command: Sequence[str]) -> int | None:
    """Where to ask pytest for a report, if the command is pytest. The code under test could else pass by exiting."""
    if any("junit" in word for word in command):
        return None
    if Path(command[0]).name == "pytest":
        return 1
    return next(
        (place + 2 for place in range(len(command)) if tuple(command[place : place + 2]) == ("-m", "pytest")), None
    )


def _shows_a_pass(report: str, hidden_tests: set[str]) -> bool:
    """Whether no test failed, and one passed: in each of the hidden modules that ran, if there are any."""
    try:
        cases = list(ElementTree.fromstring(report).iter("testcase"))
    except ElementTree.ParseError:
        return False
    has_a_pass: dict[str, bool] = {}  # by module
    for case in cases:
        outcomes = {child.tag for child in case}
        if outcomes & {"failure", "error"}:
            return False
        # A module that is skipped whole has its own name as the test's.
        parts = (case.get("classname") or case.get("name") or "").split(".")
        for module in hidden_tests.intersection(parts) if hidden_tests else [""]:
            has_a_pass[module] = has_a_pass.get(module) or "skipped" not in outcomes
    return bool(has_a_pass) and all(has_a_pass.values())


def _read(path: Path) -> str | None:
    """The start of a plain file. The code under test may have put a link or a pipe in its place."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG(path.lstat().st_mode):
            with path.open(encoding="utf-8", errors="replace") as file:
                return file.read(_READ_BYTES)
    return None


def _note(output: str, remarks: list[str]) -> str:
    return "\n".join([output.rstrip()[-NOTE_CHARACTERS:], *remarks]).strip()

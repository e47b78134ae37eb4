"""Runs `verify` in a workspace whose episode has ended, and reads the result."""

import contextlib
import json
import os
import secrets
import stat
import subprocess
from dataclasses import dataclass
from pathlib import Path

from rollout_service.sandbox import bubblewrap, reports
from rollout_service.sandbox.hidden_files import TEST_FILES, files_in, lay_over
from rollout_service.sandbox.tasks import SCORE_FILE, RowTask
from rollout_service.sandbox.workspace import WRITABLE, Workspace, WorkspaceSpec, end_commands

NOTE_CHARACTERS = 2000  # of the output: the last
_SCORE_CHARACTERS = 2**22  # that are parsed, since JSON takes many times its size in memory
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
    # Where a prefix mounts the workspace is not known, but the command starts there.
    inside = "." if spec.confinement.prefix else bubblewrap.WORKSPACE if spec.confinement.mounts else workspace.path
    score_file, report_file = (f".{name}-{secrets.token_hex(8)}" for name in ("score", "report"))
    words = [word.replace(SCORE_FILE, f"{inside}/{score_file}") for word in task.command]
    as_pytest = reports.with_pytest_report(words, f"{inside}/{report_file}")
    as_python = reports.with_python_report(words, f"{inside}/{report_file}")
    hidden = files_in(task.hidden)
    hidden_tests = {name.stem for name in hidden if any(map(name.match, TEST_FILES))}
    put_back = lay_over(workspace.path, hidden, task.original, collects_tests=bool(as_pytest and hidden_tests))
    remarks = [f"These were put back as the task has them: {', '.join(put_back)[:300]}"] if put_back else []
    try:
        done = workspace.run([*_ONE_STREAM, *(as_pytest or as_python or words)], timeout=seconds)
    except subprocess.TimeoutExpired as error:
        return Verification(0.0, _note(error.output, remarks), timed_out=True)
    score: object = float(done.returncode == 0)
    report = _read(workspace.path / report_file) or ""
    if (written := _read(workspace.path / score_file)) is not None:
        try:
            score = json.loads(written[:_SCORE_CHARACTERS])
        except (ValueError, RecursionError):
            score = written
    elif score and as_pytest and not reports.shows_a_pass(report, hidden_tests):
        score = 0.0
        remarks.append("pytest exited with 0, but its report does not show that the hidden tests ran and passed.")
    elif score and as_python and not reports.shows_a_proper_end(report, workspace.path, task.original, hidden):
        score = 0.0
        remarks.append("Python exited with 0, but its tests were not seen to run to their end and pass.")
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


def _read(path: Path) -> str | None:
    """The start of a plain file. The code under test may have put a link or a pipe in its place."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG(path.lstat().st_mode):
            with path.open(encoding="utf-8", errors="replace") as file:
                return file.read(_READ_BYTES)
    return None


def _note(output: str, remarks: list[str]) -> str:
    return "\n".join([output.rstrip()[-NOTE_CHARACTERS:], *remarks]).strip()

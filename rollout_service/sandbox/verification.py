"""Runs `verify` in a workspace whose episode has ended, and reads the result."""

import contextlib
import json
import os
import re
import secrets
import stat
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rollout_service.sandbox import bubblewrap
from rollout_service.sandbox.hidden_files import lay_over
from rollout_service.sandbox.programs import module_of
from rollout_service.sandbox.setup import RowFolders
from rollout_service.sandbox.workspace import WRITABLE, Workspace, WorkspaceSpec, end_commands

SCORE_VARIABLE = "ROLLOUT_SCORE_FILE"
NOTE_CHARACTERS = 2000  # of the output: the last
_READ_BYTES = 2**16  # of a score or a report


@dataclass(frozen=True)
class Verification:
    """`score` is 1 or 0, or whatever JSON the command wrote."""

    score: object
    note: str
    timed_out: bool = False


def verify(spec: WorkspaceSpec, command: Sequence[str], folders: RowFolders, seconds: float) -> Verification:
    """Ends the episode's commands, and runs this one with a new HOME and /tmp, where the policy has left nothing."""
    folder = Path(spec.folder)
    end_commands(folder, "playing")
    for name in WRITABLE:
        if (name != "workspace" or (folder / name).is_symlink()) and os.path.lexists(folder / name):
            (folder / name).rename(folder / f"old-{name}")
        (folder / name).mkdir(exist_ok=True)
    (folder / "verifying").mkdir()
    put_back = lay_over(folder / "workspace", folders.hidden, folders.original)
    confinement = spec.confinement
    # Where a prefix mounts the workspace is not known, but the command starts there.
    inside = "." if confinement.prefix else bubblewrap.WORKSPACE if confinement.mounts else folder / "workspace"
    score_file, report_file = (f".{name}-{secrets.token_hex(8)}" for name in ("score", "report"))
    variables = {SCORE_VARIABLE: f"{inside}/{score_file}"}
    if wants_report := _is_plain_pytest(command) and not confinement.prefix:
        variables["PYTEST_ADDOPTS"] = f"{os.environ.get('PYTEST_ADDOPTS', '')} '--junitxml={inside}/{report_file}'"
    workspace = Workspace(WorkspaceSpec(spec.folder, confinement, "verifying"), variables)
    remarks = [f"These were put back as the task has them: {', '.join(put_back)[:300]}"] if put_back else []
    try:
        done = workspace.run(command, timeout=seconds)
    except subprocess.TimeoutExpired as error:
        return Verification(0.0, _note(f"{error.output}{error.stderr!s}", remarks), timed_out=True)
    score: object = float(done.returncode == 0)
    if (written := _read(workspace.path / score_file)) is not None:
        try:
            score = json.loads(written)
        except (ValueError, RecursionError):
            score = written
    elif score and wants_report and not _has_a_pass(_read(workspace.path / report_file) or ""):
        score = 0.0
        remarks.append("pytest exited with 0, but did not report a test that passed.")
    return Verification(score, _note(done.stdout + done.stderr, remarks))


def _is_plain_pytest(command: Sequence[str]) -> bool:
    """Whether pytest can be asked for a report. The code under test could otherwise pass by exiting with 0."""
    is_pytest = "pytest" in (Path(command[0]).name, module_of(command))
    return is_pytest and not any("junit" in word for word in command)


def _has_a_pass(report: str) -> bool:
    counts = dict(re.findall(r'(\w+)="(\d+)"', report.partition("<testcase")[0]))
    return int(counts.get("tests", 0)) > int(counts.get("skipped", 0)) and counts["failures"] == counts["errors"] == "0"


def _read(path: Path) -> str | None:
    """The start of a plain file. The code under test may have put a link or a pipe in its place."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG(path.lstat().st_mode):
            with path.open(errors="replace") as file:
                return file.read(_READ_BYTES)
    return None


def _note(output: str, remarks: list[str]) -> str:
    return "\n".join([output.rstrip()[-NOTE_CHARACTERS:], *remarks]).strip()

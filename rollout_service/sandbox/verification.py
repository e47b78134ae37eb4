"""Runs `verify` in a workspace whose episode has ended, and reads the result.

The code under test can exit with 0 at any time, so pytest, unittest and Python scripts are also made to write a report.
"""

import contextlib
import filecmp
import json
import os
import re
import secrets
import stat
import subprocess
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from rollout_service.sandbox import bubblewrap
from rollout_service.sandbox.hidden_files import TEST_FILES, files_in, lay_over
from rollout_service.sandbox.tasks import SCORE_FILE, RowTask
from rollout_service.sandbox.workspace import WRITABLE, Workspace, WorkspaceSpec, end_commands

NOTE_CHARACTERS = 2000  # of the output: the last
_SCORE_CHARACTERS = 2**22  # that are parsed, since JSON takes many times its size in memory
_READ_BYTES = 2**26  # of a score or a report
_ONE_STREAM = ("/bin/sh", "-c", 'exec "$@" 2>&1', "sh")
_PYTHON = re.compile(r"python[\d.]*")
_PLAIN_FLAGS = re.compile(r"-[bBEqsu]+")
# It runs a script or unittest as Python would. If that ends well, it lists the files whose code has ended it.
_WATCHER = """
import json, os, runpy, sys, traceback, unittest
report, sys.argv, top = os.path.abspath(sys.argv[1]), sys.argv[2:], os.getcwd()
results, files = [], []
def run(self, test, run=unittest.TextTestRunner.run):
    results.append(run(self, test))
    return results[-1]
unittest.TextTestRunner.run = run
try:
    if sys.argv[0] == "-m":
        sys.path[0], sys.argv = top, sys.argv[1:]
        runpy.run_module("unittest", run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
        runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
except SystemExit as error:
    if error.code:
        raise
    names = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    files = [os.path.relpath(os.path.join(top, name), top) for name in names]
if not results or (
    all(each.wasSuccessful() for each in results) and any(each.testsRun > len(each.skipped) for each in results)
):
    with open(report, "w") as file:
        json.dump(files, file)
"""


@dataclass(frozen=True)
class Verification:
    """The result of `verify`. `score` is 1 or 0 for pass or fail, or the score file's content, not yet checked."""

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
    as_pytest = _with_pytest_report(words, f"{inside}/{report_file}")
    as_python = _with_python_report(words, f"{inside}/{report_file}")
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
    elif score and as_pytest and not _shows_a_pass(report, hidden_tests):
        score = 0.0
        remarks.append("pytest exited with 0, but its report does not show that the hidden tests ran and passed.")
    elif score and as_python and not _shows_a_proper_end(report, workspace.path, task.original, hidden):
        score = 0.0
        remarks.append("Python exited with 0, but its tests were not seen to run to their end and pass.")
    return Verification(score, _note(done.stdout, remarks))


def _handed_over(spec: WorkspaceSpec) -> Workspace:
    """Ends the episode's commands, and returns its workspace with a new HOME and /tmp that the policy never touched."""
    folder = Path(spec.folder)
    end_commands(folder, "playing")
    for name in WRITABLE:
        if (name != "workspace" or (folder / name).is_symlink()) and os.path.lexists(folder / name):
            (folder / name).rename(folder / f"old-{name}")
        (folder / name).mkdir(exist_ok=True)
    (folder / "verifying").mkdir()
    return Workspace(WorkspaceSpec(spec.folder, spec.confinement, "verifying"))


def _read(path: Path) -> str | None:
    """Reads the start of a plain file, or returns None. The code under test may have put a link or a pipe there."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG(path.lstat().st_mode):
            with path.open(encoding="utf-8", errors="replace") as file:
                return file.read(_READ_BYTES)
    return None


def _note(output: str, remarks: list[str]) -> str:
    return "\n".join([output.rstrip()[-NOTE_CHARACTERS:], *remarks]).strip()


def _with_pytest_report(command: Sequence[str], report: str) -> list[str] | None:
    """Adds the flag that makes pytest write this report. Returns None if the command is not pytest."""
    indexes = [index + 2 for index in range(len(command)) if tuple(command[index : index + 2]) == ("-m", "pytest")]
    if Path(command[0]).name == "pytest":
        indexes = [1]
    if not indexes or any("no:junitxml" in word for word in command):
        return None
    index = len(command) if any("junit" in word for word in command) else indexes[0]  # the last such flag counts
    return [*command[:index], f"--junitxml={report}", *command[index:]]


def _shows_a_pass(report: str, hidden_tests: set[str]) -> bool:
    """Whether pytest's report has no failure, and a pass in each hidden module that ran (or any, if none is hidden)."""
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


def _with_python_report(command: Sequence[str], report: str) -> list[str] | None:
    """Wraps `python FILE.py` or `-m unittest` in a watcher that writes this report. Returns None for other commands."""
    index = next((index for index, word in enumerate(command) if index and not _PLAIN_FLAGS.fullmatch(word)), None)
    if not index or not _PYTHON.fullmatch(Path(command[0]).name):
        return None
    if not command[index].endswith(".py") and tuple(command[index : index + 2]) != ("-m", "unittest"):
        return None
    return [*command[:index], "-c", _WATCHER, report, *command[index:]]


def _shows_a_proper_end(report: str, workspace: Path, original: Path | None, hidden: Collection[Path]) -> bool:
    """Whether the watcher's report shows that the tests passed, and that no file of the policy's called exit."""
    try:
        names = [Path(name) for name in json.loads(report)]
    except (ValueError, TypeError, RecursionError):
        return False
    for name in names:
        if name in hidden or os.pardir in name.parts or name.name.startswith("<"):  # the last is Python's own code
            continue
        if not original or not filecmp.cmpfiles(original, workspace, [str(name)], shallow=False)[0]:
            return False
    return True

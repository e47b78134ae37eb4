"""Has a `verify` command report how its tests ended, since the code under test can exit with 0 at any time."""

import filecmp
import json
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from xml.etree import ElementTree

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


def with_pytest_report(command: Sequence[str], report: str) -> list[str] | None:
    """The command with a flag that has it write this report. None unless it is pytest."""
    places = [place + 2 for place in range(len(command)) if tuple(command[place : place + 2]) == ("-m", "pytest")]
    if Path(command[0]).name == "pytest":
        places = [1]
    if not places or any("no:junitxml" in word for word in command):
        return None
    place = len(command) if any("junit" in word for word in command) else places[0]  # the last such flag counts
    return [*command[:place], f"--junitxml={report}", *command[place:]]


def shows_a_pass(report: str, hidden_tests: set[str]) -> bool:
    """Whether pytest's report has no failure, and a pass: in each of the hidden modules that ran, if there are any."""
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


def with_python_report(command: Sequence[str], report: str) -> list[str] | None:
    """The command under a watcher that writes this report. None unless it is `python FILE.py` or `-m unittest`."""
    place = next((place for place, word in enumerate(command) if place and not _PLAIN_FLAGS.fullmatch(word)), None)
    if not place or not _PYTHON.fullmatch(Path(command[0]).name):
        return None
    if not command[place].endswith(".py") and tuple(command[place : place + 2]) != ("-m", "unittest"):
        return None
    return [*command[:place], "-c", _WATCHER, report, *command[place:]]


def shows_a_proper_end(report: str, workspace: Path, original: Path | None, hidden: Collection[Path]) -> bool:
    """Whether the watcher saw the tests end well, and by no exit from a file that the policy has written."""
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

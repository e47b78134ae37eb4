"""Prints a line for each check of `selftest`, and ends the process if one hangs."""

import collections
import faulthandler
import os
import shutil
import sys
import tempfile
import textwrap
import threading
import time
from collections.abc import Callable
from pathlib import Path

from rollout_service.errors import describe, printable

_INDENT = " " * 6
MESSAGE_CHARACTERS = 4000  # enough for the end of an engine's log


class CheckFailed(Exception):
    """A check has found a fault. The message gives the cause, and `way_out` says what to try."""

    def __init__(self, cause: str, way_out: str) -> None:
        super().__init__(cause)
        self.way_out = way_out


class CheckSkipped(Exception):
    """A check cannot be made here. The message says why."""


def with_advice(way_out: str, advice: str | None) -> str:
    """Adds the engine kind's own advice to a way out, if it has any."""
    return f"{way_out} {advice}" if advice else way_out


class Report:
    """Runs checks and prints their outcomes. If one fails, the logs under `runs` are copied out and kept."""

    def __init__(self, runs: Path) -> None:
        self._runs = runs
        self._counts: collections.Counter[str] = collections.Counter()

    def run(self, name: str, check: Callable[[], str], seconds: float) -> bool:
        """Runs a check, and returns False if it failed. A check that takes more than `seconds` ends the process."""
        began = time.monotonic()
        deadline = threading.Timer(seconds, self._give_up, (name, seconds))
        deadline.daemon = True
        deadline.start()
        try:
            outcome, text = _outcome_of(check)
        finally:
            deadline.cancel()
        took = "" if outcome == "skip" else f" ({time.monotonic() - began:.0f} s)"
        self._show(outcome, f"{name}{took}: {text}")
        return outcome != "FAIL"

    def finish(self) -> int:
        """Prints the summary, and returns the exit code."""
        counts = self._counts
        print(f"\n{counts['ok']} passed, {counts['FAIL']} failed, {counts['skip']} skipped.", flush=True)
        if not counts["FAIL"]:
            return 0
        print(f"For a bug report, paste all of the above. The logs are kept in {self._keep_logs()}", flush=True)
        return 1

    def _show(self, outcome: str, text: str) -> None:
        self._counts[outcome] += 1
        indented = textwrap.indent(printable(text), _INDENT)
        print(outcome + indented[len(outcome) :], flush=True)

    def _keep_logs(self) -> str:
        kept = tempfile.mkdtemp(prefix="rollout-selftest-logs-")
        for log in self._runs.rglob("*.log"):
            run = log.relative_to(self._runs).parts[0]
            shutil.copy(log, Path(kept, f"{run}-{log.name}"))
        return kept

    def _give_up(self, name: str, seconds: float) -> None:
        """Reports a hung check and exits, since a call into NCCL cannot be interrupted. The service dies with us."""
        try:
            self._show(
                "FAIL",
                f"{name}: it did not end in {seconds:g} s, so no further check is made. The stacks follow.\n"
                "Way out: if it is only slow, raise budget.stall_seconds.",
            )
            faulthandler.dump_traceback(sys.stderr)
            self.finish()
        finally:
            os._exit(1)


def _outcome_of(check: Callable[[], str]) -> tuple[str, str]:
    try:
        return "ok", check()
    except CheckSkipped as reason:
        return "skip", str(reason)
    except CheckFailed as failure:
        return "FAIL", f"{failure}\nWay out: {failure.way_out}"
    except Exception as error:
        return "FAIL", f"{describe(error, MESSAGE_CHARACTERS)}\nWay out: report this as a bug."

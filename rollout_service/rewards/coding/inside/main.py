"""The first process in the sandbox. It forks the model's process, and only then reads the tests and runs them."""

import ctypes
import json
import os
import resource
import signal
import socket
import sys
import tempfile
from importlib.machinery import PathFinder
from typing import IO, Any, NoReturn

from rollout_service.rewards.coding.inside.cases import run_function, run_program
from rollout_service.rewards.coding.inside.link import Channel
from rollout_service.rewards.coding.inside.scripts import run_scripts
from rollout_service.rewards.coding.inside.solution import limit, run
from rollout_service.rewards.coding.inside.subject import Subject

STARTED = "started\n"
_STACK_BYTES = 2**28
_PR_SET_DUMPABLE = 4


def main() -> NoReturn:
    """Reads the job from standard input, and writes `STARTED` and a verdict."""
    sys.set_int_max_str_digits(0)
    limit(resource.RLIMIT_CORE, 0)
    if sys.platform == "linux":
        limit(resource.RLIMIT_STACK, _STACK_BYTES)
    ours, theirs = socket.socketpair()
    outputs: list[IO[bytes]] = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115
    if not (pid := os.fork()):
        ours.close()
        run(Channel(theirs), outputs)
    theirs.close()
    # No other process of the same user may then trace this one, read its memory or open its descriptors.
    if sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        sys.exit("the tests' process cannot be closed to others")
    job = json.loads(sys.stdin.buffer.read())
    sys.setrecursionlimit(job["code"]["recursion_limit"])
    _fix_import_path()
    subject = Subject(job, pid, channel=Channel(ours), outputs=outputs)
    os.write(1, STARTED.encode())
    with open(os.devnull, "r+") as nothing:
        for descriptor in range(3):
            os.dup2(nothing.fileno(), descriptor)
    limit(resource.RLIMIT_AS, job["memory_bytes"])
    signal.setitimer(signal.ITIMER_REAL, job["seconds"])  # for a container that outlives its command
    try:
        _run_tests(subject, job["tests"])
    except BaseException as error:
        subject.fail(error)
    subject.end("passed")


def _fix_import_path() -> None:
    """Ignores what tests add to `sys.path`, such as their folder, where the model's code can leave a module."""
    installed = sys.path.copy()

    class _Finder(PathFinder):
        @classmethod
        def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> Any:
            return super().find_spec(fullname, installed if path is None else path, target)

    sys.meta_path[sys.meta_path.index(PathFinder)] = _Finder


def _run_tests(subject: Subject, tests: dict[str, Any]) -> None:
    if "sources" in tests:
        run_scripts(subject, tests["sources"], tests["helpers"], tests["entry_point"])
    elif tests["function"]:
        run_function(subject, tests["function"], tests["cases"], may_be_wrapped=tests["may_be_wrapped"])
    else:
        run_program(subject, tests["cases"])

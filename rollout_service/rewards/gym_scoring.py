"""Runs reasoning-gym's scorers, which trust the answer: many evaluate it, or index into what it parses as."""

import contextlib
import functools
import math
import resource
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rollout_service.rewards.gym_expressions import only_expressions

CPU_SECONDS = 5  # for one answer. CPU time, so that a busy machine makes no right answer wrong
MEMORY_BYTES = 2**31  # beyond what the process has at its start
_REPEAT_SECONDS = 0.1  # a scorer may catch the interruption, and go on
_Scorer = Callable[[str, dict[str, Any]], float]  # of the given answer, and the task's entry


class _OutOfTime(BaseException):
    """Interrupts a scorer. It is no `Exception`, since most scorers catch those."""


def score(task: str, given: str, entry: dict[str, Any]) -> float:
    """Gives the task's score, or 0 if the answer makes its scorer raise or take too long."""
    scorer = _scorer_of(task)
    try:
        with only_expressions(entry["answer"]), _time_limit():
            value = float(scorer(given, entry))
    except _OutOfTime:
        return 0.0
    except (Exception, SystemExit):
        if isinstance(entry["answer"], str):
            scorer(entry["answer"], entry)  # if this raises too, the fault is the row's and must not pass for a 0
        return 0.0
    return value if math.isfinite(value) else 0.0


def limit_memory() -> None:
    """Makes an answer that asks for all memory raise `MemoryError`. It holds for the whole process, on Linux only."""
    with contextlib.suppress(FileNotFoundError):
        pages = int(Path("/proc/self/statm").read_text().split()[5])  # of data and stack
        limit = pages * resource.getpagesize() + MEMORY_BYTES
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY or limit < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))


@functools.cache
def _scorer_of(task: str) -> _Scorer:
    from reasoning_gym import get_score_answer_fn

    scorer: _Scorer = get_score_answer_fn(task)
    return scorer


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    """Raises `_OutOfTime`, also if the block has caught that. Only the main thread gets signals, and so a limit."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    expired = False

    def interrupt(*_: object) -> None:
        nonlocal expired
        expired = True
        raise _OutOfTime

    previous = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS, _REPEAT_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    if expired:
        raise _OutOfTime

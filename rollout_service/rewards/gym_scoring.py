"""Runs reasoning-gym's scorers, which trust the answer: many evaluate it, or index into what it parses as."""

import contextlib
import functools
import math
import resource
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollout_service.rewards.cpu_limit import OutOfCpuTime, cpu_limit
from rollout_service.rewards.gym_expressions import only_expressions

CPU_SECONDS = 5  # for one answer. CPU time, so that a busy machine makes no right answer wrong
MEMORY_BYTES = 2**31  # beyond what the process has at its start
_Scorer = Callable[[str, dict[str, Any]], float]  # of the given answer, and the task's entry


def score(task: str, given: str, entry: dict[str, Any]) -> float:
    """Gives the task's score, or 0 if the answer makes its scorer raise or take too long."""
    scorer = _scorer_of(task)
    try:
        with only_expressions(entry["answer"]), cpu_limit(CPU_SECONDS):
            value = float(scorer(given, entry))
    except OutOfCpuTime:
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

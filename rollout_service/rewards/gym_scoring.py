"""Runs reasoning-gym's scorers under limits, since they trust the answer, and many evaluate it as code."""

import ast
import contextlib
import functools
import math
import resource
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rollout_service.rewards.cpu_limit import OutOfCpuTime, cpu_limit

CPU_SECONDS = 5  # for one answer. CPU time, so that a busy machine makes no right answer wrong
MEMORY_BYTES = 2**31  # beyond what the process has at its start
_Scorer = Callable[[str, dict[str, Any]], float]  # of the given answer, and the task's entry
_SYNTAX = (
    *(ast.Expression, ast.Constant, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.Name, ast.Load, ast.Call, ast.keyword),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop),
)
# SymPy's parser writes the capitalised ones. None of these reaches anything but its arguments.
_FUNCTIONS = (
    *("Symbol", "Function", "Integer", "Float", "Rational", "Add", "Mul", "Pow", "Max", "Min"),
    *("sqrt", "cbrt", "root", "abs", "pow", "max", "min"),
)
_PARSER = "sympy.parsing.sympy_parser"
_patch_lock = threading.RLock()  # the modules are shared by all threads


def score(task: str, given: str, entry: dict[str, Any]) -> float:
    """Returns the task's score for the given answer, or 0 if the answer makes the scorer raise or take too long."""
    scorer = _scorer_of(task)
    try:
        with _only_expressions(entry["answer"]), cpu_limit(CPU_SECONDS):
            value = float(scorer(given, entry))
    except OutOfCpuTime:
        return 0.0
    except (Exception, SystemExit):
        if isinstance(entry["answer"], str):
            scorer(entry["answer"], entry)  # if this raises too, the fault is the row's and must not pass for a 0
        return 0.0
    return value if math.isfinite(value) else 0.0


def limit_memory() -> None:
    """Caps this process's memory on Linux, so that an answer that asks for all of it raises `MemoryError`."""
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
def _only_expressions(reference: object) -> Iterator[None]:
    """Replaces `eval` in reasoning-gym's modules and in SymPy's parser with a restricted one, until the block ends.

    Some scorers pass the answer to `eval`, and others to SymPy's parser, which ends in `eval` too. The replacement
    takes only literals, arithmetic and mathematical functions, and a scorer treats anything else as unreadable. An
    unsolved `Integral` would pass for any integral's solution, so it is read only if the `reference` has one too.
    """
    functions = (*_FUNCTIONS, "Integral") if "Integral(" in str(reference) else _FUNCTIONS
    with _patch_lock:
        modules = [each for name, each in list(sys.modules.items()) if name.startswith(("reasoning_gym.", _PARSER))]
        for module in modules:
            vars(module)["eval"] = functools.partial(_evaluate, functions)
        try:
            yield
        finally:
            for module in modules:
                vars(module).pop("eval", None)


def _evaluate(
    functions: tuple[str, ...], source: str, outer: Mapping[str, Any] = {}, inner: Mapping[str, Any] = {}
) -> Any:
    """Evaluates an expression without the caller's own variables, which hold the right answer."""
    from sympy import Basic, FunctionClass

    tree = ast.parse(source.strip(), mode="eval")
    names: dict[str, Any] = {"__builtins__": {}}
    for node in ast.walk(tree):
        if not isinstance(node, _SYNTAX):
            raise SyntaxError(f"an answer may have no {type(node).__name__}")
        if isinstance(node, ast.Name):
            value = names[node.id] = inner.get(node.id, outer.get(node.id))
            if value is None or not (node.id in functions or isinstance(value, Basic | FunctionClass)):
                raise NameError(f"name {node.id!r} is not defined")
    return eval(compile(tree, "answer", "eval"), names)

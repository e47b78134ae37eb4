"""Tests code against inputs and expected outputs, either as a program or as a function."""

import decimal
import json
import math
import re
import reprlib
from typing import Any

from rollout_service.rewards.coding.inside.proxies import Proxy
from rollout_service.rewards.coding.inside.subject import Subject

TOLERANCE = 1e-6  # absolute or relative, where a decimal is expected
_PLACES = 5  # to which LeetCode rounds its expected results
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)


def run_program(subject: Subject, cases: list[list[str]]) -> None:
    """Runs the code as a program on each case's input, and ends with a failure at the first wrong output."""
    for number, (given, expected) in enumerate(cases, 1):
        if not _is_same_text(printed := subject.output_for(given), expected):
            subject.end("failed", _mismatch(number, printed, expected))


def run_function(subject: Subject, name: str, cases: list[list[Any]], *, may_be_wrapped: bool) -> None:
    """Calls the function, or that method of `Solution`, on each case, and ends with a failure at a wrong result.

    With `may_be_wrapped`, each expected result may be the one item of its list: in all cases, or in none.
    """
    module = subject.module()
    is_method = hasattr(module, "Solution") and hasattr(module.Solution, name)
    readings = [False, True] if may_be_wrapped else [False]
    for number, (arguments, expected) in enumerate(cases, 1):
        function = getattr(module.Solution() if is_method else module, name)
        result = function(*(map(_with_integer_keys, arguments)))
        readings = [wrapped for wrapped in readings if _is_same(result, expected[0] if wrapped else expected)]
        if not readings:
            subject.end("failed", _mismatch(number, result, expected))


def _mismatch(number: int, given: object, expected: object) -> str:
    return f"case {number} gave {reprlib.repr(given)}, and not {reprlib.repr(expected)}"


def _is_same_text(printed: str, expected: str) -> bool:
    """Whether a program's output matches the expected text, line by line and word by word."""
    ours, theirs = ([line.split() for line in text.strip().split("\n")] for text in (printed, expected))
    return ours == theirs or (
        list(map(len, ours)) == list(map(len, theirs)) and all(map(_is_same_word, printed.split(), expected.split()))
    )


def _is_same_word(printed: str, expected: str) -> bool:
    if printed == expected or not (_NUMBER.fullmatch(printed) and _NUMBER.fullmatch(expected)):
        return printed == expected
    if "." in expected:
        return _is_close(float(printed), float(expected))
    return "." in printed and decimal.Decimal(printed) == decimal.Decimal(expected)


def _is_close(result: float, expected: float) -> bool:
    return math.isfinite(expected) and math.isclose(result, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE)


def _is_same(result: Any, expected: Any) -> bool:
    """Compares a result with one that has been through JSON, which has no tuples and only text as keys."""
    if type(result).__module__ == "numpy":
        result = result.tolist()
    if isinstance(expected, list):
        items = list(result) if isinstance(result, list | tuple) else None  # a subclass may lie about its length
        return items is not None and len(items) == len(expected) and all(map(_is_same, items, expected))
    if isinstance(expected, dict):
        if not isinstance(result, dict) or dict.__len__(result) != len(expected):
            return False
        named = {key if isinstance(key, str) else json.dumps(key): item for key, item in dict.items(result)}
        return all(key in named and _is_same(named[key], item) for key, item in expected.items())
    if isinstance(expected, float) and isinstance(result, int | float) and not isinstance(result, Proxy):
        is_rounded = round(result, _PLACES) == expected != round(expected, _PLACES - 1)
        return result == expected or is_rounded or _is_close(result, expected)
    return bool(result == expected)


def _with_integer_keys(argument: Any) -> Any:
    """Turns a dict's keys back into integers after JSON, as the graders of APPS and TACO do."""
    if isinstance(argument, dict) and all(re.fullmatch(r"0|-?[1-9][0-9]*", key) for key in argument):
        return {int(key): item for key, item in argument.items()}
    return argument

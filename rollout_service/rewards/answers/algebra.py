"""Decides whether two expressions in LaTeX are equal. math-verify reads them and does the algebra.

It rounds decimals to six places, whatever their size. So it is given fractions, and numbers are compared here.
"""

import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from rollout_service.rewards.cpu_limit import OutOfCpuTime, cpu_limit

CPU_SECONDS = 5  # to read or compare one expression, after which it counts as wrong
_DIGITS = 60  # to which irrational numbers are worked out
_SMALLEST_POWER = 350  # math-verify takes a difference below ten to minus this for 0. No float is as small
_LARGEST_DECIMAL = sympy.Integer(10) ** 2000
_RATIO = re.compile(r"(-?) ?(?:\\frac\{(\d+)\}\{(\d+)\}|(\d+)(?:/(\d+))?)")
# math-verify's own handling of units drops any text at the end, and the variable of "2t".
_KEEPING_UNITS = dataclasses.replace(LatexExtractionConfig().normalization_config, units=False)
_LATEX = [LatexExtractionConfig(normalization_config=_KEEPING_UNITS)]
# A decimal with fewer significant digits means just what it says.
ROUNDED_DIGITS = 5  # as 0.083333 has, for 1/12
ROUNDED_FROM_A_DECIMAL = 6  # so that 1067.5 is not 1067.53
FLOAT_DIGITS = 16  # the last of which a large float may have wrong
NOISE = Fraction(1, 10**6)  # relative, as from arithmetic on floats

_DECIMAL = re.compile(r"(?<![\d.])(\d*\.\d+|\d+\.(?= \\times))(?: \\times 10\^\{([-+]?\d{1,3})\}(?!\^))?")


def are_equal(expected: str, given: str) -> bool:
    """Whether two LaTeX expressions are equal, allowing for rounded decimals. Both need plain numbers and no units."""
    exact_expected = _with_fractions(expected, {})
    exact_given = _with_fractions(given, {})
    return (
        _are_exactly_equal(exact_expected, exact_given)
        or _are_exactly_equal(exact_expected, _unrounded(given, expected))
        or _are_exactly_equal(_unrounded(expected, given), exact_given)
    )


def rounds_to(expression: str, rounded: str) -> bool:
    """Whether `rounded` is a decimal or a percentage within one of its last place from the expression's value."""
    match = re.fullmatch(r"(-?\d*\.(\d+)|-?\d+(?= ?%)) ?(%?)", rounded)
    if not match or not _is_number(value := _parsed(_with_fractions(expression, {}))):
        return False
    scaled = value * 100 if match[3] else value
    return bool(_in_time(lambda: bool(abs(scaled - sympy.Rational(match[1])) * 10 ** len(match[2] or "") < 1)))


def _are_exactly_equal(expected: str, given: str) -> bool:
    if not expected or not given:
        return False
    expected_value = _parsed(expected)
    given_value = _parsed(given)
    if expected_value is None or given_value is None:
        return False
    numbers = [_numbers_of(expected_value), _numbers_of(given_value)]
    if all(numbers) and min(map(len, numbers)) == 1:
        return bool(_in_time(lambda: all(_is_same_number(a, b) for a in numbers[0] for b in numbers[1])))
    options = {"numeric_precision": _SMALLEST_POWER, "timeout_seconds": _clock_limit()}
    return bool(_in_time(lambda: verify(expected_value, given_value, **options)))


def _numbers_of(value: Any) -> list[Any]:
    """Returns the number that a parsed value is, or the numbers in a set of them. Anything else gives an empty list."""
    members = value.args if isinstance(value, sympy.FiniteSet) else [value]
    return list(members) if all(map(_is_number, members)) else []


def _is_number(value: Any) -> bool:
    return isinstance(value, sympy.Expr) and not value.is_Matrix and value.is_number


def _is_same_number(first: Any, second: Any) -> bool:
    first = first.doit()
    second = second.doit()
    if first == second or (first.is_Rational and second.is_Rational):
        return bool(first == second)
    if not (first.is_finite and second.is_finite) or first == 0 or second == 0:
        return bool(sympy.simplify(first - second) == 0)
    # Like terms cancel exactly, so a small difference shows beside a huge value.
    error = abs((first - second).evalf(_DIGITS))
    return bool(error <= min(abs(first.evalf(_DIGITS)), 1) / 10**_DIGITS)


def _unrounded(text: str, other: str) -> str:
    """Rewrites `text` with each rounded decimal replaced by the exact number in `other` that it stands for.

    Returns "" if no decimal stands for one.
    """
    own = _decimals_in(text)
    if not own:
        return ""
    others = _decimals_in(other)
    other_value = _parsed(_with_fractions(other, {}))

    def find() -> dict[Decimal, str]:
        return {
            decimal: f"({sympy.latex(number)})"
            for number, value in _magnitudes_in(other_value)
            for decimal in own
            if _stands_for(decimal, value, others=others)
        }

    meant = _in_time(find)
    return _with_fractions(text, meant) if meant else ""


def _magnitudes_in(value: Any) -> Iterator[tuple[Any, Fraction]]:
    """Yields the magnitude of each real number in an expression, innermost first, both exactly and as a fraction."""
    for part in value if isinstance(value, sympy.MatrixBase) else getattr(value, "args", ()):
        yield from _magnitudes_in(part)
    if _is_number(value) and value.is_real and 1 / _LARGEST_DECIMAL < abs(value) < _LARGEST_DECIMAL:
        number = abs(value.doit())
        ratio = number if number.is_Rational else sympy.Rational(number.evalf(_DIGITS))
        yield number, Fraction(ratio.p, ratio.q)


@functools.lru_cache(4096)
def _parsed(text: str) -> Any:
    """Parses LaTeX into sympy, or returns None. It is cached, since a group's samples share the expected answer."""
    if match := _RATIO.fullmatch(text):  # most answers are, and the parser takes a hundred times as long
        return sympy.Rational(int(match[1] + (match[2] or match[4])), int(match[3] or match[5] or 1))
    found = _in_time(
        lambda: parse(
            rf"\boxed{{{text}}}",
            _LATEX,
            fallback_mode="no_fallback",
            extraction_mode="first_match",  # or math-verify would settle for any part that it can read
            parsing_timeout=_clock_limit(),
        )
    )
    return found[0] if found else None


def _in_time(work: Callable[[], object]) -> Any:
    """Returns `work()`, or None if it runs out of CPU time or raises. sympy fails with many kinds of exception."""
    try:
        with cpu_limit(CPU_SECONDS):
            return work()
    except (OutOfCpuTime, Exception):
        return None


def _clock_limit() -> int | None:
    """Returns a timeout for math-verify that is never reached. It warns without one, and refuses one in a thread."""
    return 86_400 if threading.current_thread() is threading.main_thread() else None


def _decimals_in(text: str) -> list[Decimal]:
    """Returns the decimals in the text, without their signs, and with the digits that were written."""
    return [_decimal(match) for match in _DECIMAL.finditer(text)]


def _with_fractions(text: str, meant: Mapping[Decimal, str]) -> str:
    """Replaces each decimal in the text by its LaTeX in `meant`, or else by an exact fraction."""

    def replacement(match: re.Match[str]) -> str:
        decimal = _decimal(match)
        numerator, denominator = decimal.as_integer_ratio()
        latex = meant.get(decimal, rf"\frac{{{numerator}}}{{{denominator}}}")
        return f"{{{latex}}}" if text.endswith(("^", "_"), 0, match.start()) else latex

    return _DECIMAL.sub(replacement, text)


def _stands_for(decimal: Decimal, value: Fraction, *, others: list[Decimal]) -> bool:
    """Whether a decimal is a rounding of `value`. `others` are the decimals in the answer that `value` came from."""
    digits = len(decimal.as_tuple().digits)
    written = [other for other in others if other == value]
    if digits < (ROUNDED_FROM_A_DECIMAL if written else ROUNDED_DIGITS):
        return False
    error = abs(Fraction(decimal) - value)
    if error <= _half_of_last_place(decimal):
        return True
    if digits >= FLOAT_DIGITS and _half_of_last_place(decimal) > 1:
        return error <= value * Fraction(10) ** (1 - FLOAT_DIGITS)
    # Noise never reaches a digit that both have written, nor the first six places of a value that is exact.
    limit = max(map(_half_of_last_place, [decimal, *written])) if written else NOISE / 2
    return error <= min(NOISE * value, limit)


def _decimal(match: re.Match[str]) -> Decimal:
    return Decimal(f"{match[1]}e{match[2] or 0}")


def _half_of_last_place(decimal: Decimal) -> Fraction:
    return Fraction(10) ** int(decimal.as_tuple().exponent) / 2

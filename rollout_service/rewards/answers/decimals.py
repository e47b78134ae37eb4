"""Decimals as exact fractions, and how far one may lie from the value that it stands for."""

import re
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction

# A decimal with fewer significant digits means just what it says.
ROUNDED_DIGITS = 5  # as 0.083333 has, for 1/12
ROUNDED_FROM_A_DECIMAL = 6  # so that 1067.5 is not 1067.53
FLOAT_DIGITS = 16  # the last of which a large float may have wrong
NOISE = Fraction(1, 10**6)  # relative, as from arithmetic on floats

_DECIMAL = re.compile(r"(?<![\d.])(\d*\.\d+|\d+\.(?= \\times))(?: \\times 10\^\{([-+]?\d{1,3})\}(?!\^))?")


def decimals_in(text: str) -> list[Decimal]:
    """Without their signs, and with the digits that were written."""
    return [_decimal(match) for match in _DECIMAL.finditer(text)]


def exact(text: str, meant: Mapping[Decimal, str]) -> str:
    """Each decimal as what it is `meant` for, or else as a fraction."""

    def replacement(match: re.Match[str]) -> str:
        decimal = _decimal(match)
        numerator, denominator = decimal.as_integer_ratio()
        latex = meant.get(decimal, rf"\frac{{{numerator}}}{{{denominator}}}")
        return f"{{{latex}}}" if text.endswith(("^", "_"), 0, match.start()) else latex

    return _DECIMAL.sub(replacement, text)


def stands_for(decimal: Decimal, value: Fraction, *, others: list[Decimal]) -> bool:
    """`others` are the decimals of the answer that has the value."""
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

"""Whether two normalized answers are the same: as text, a time of day, words or a quantity."""

import re
from collections.abc import Iterator

from rollout_service.rewards.answers import algebra
from rollout_service.rewards.answers.notation import TEXT, plain, with_plain_numbers
from rollout_service.rewards.answers.units import as_arithmetic, split_units

_TIME = re.compile(r"(?i)([01]?\d|2[0-3])(?: ?: ?([0-5]\d))? ?(?:([ap])\.? ?m)?")
_WORDS = re.compile(r"(?=.*[^\W\d]{3})[^\W\d]+(?:[ '-][^\W\d]+)*")
_NEEDLESS_SPACE = re.compile(r"(?<=[^\w.]) | (?=[^\w.])")
_AT_LEAST_ONE = re.compile(r"-?\(?[1-9][\d.]*(?:[ +]?\\frac\{\d+\}\{\d+\}\)?)?")


def are_same(expected: str, given: str) -> bool:
    if not expected or not given:
        return False
    if re.fullmatch("[0-9]+", expected + given):  # most answers are, and need none of the rest
        return expected.lstrip("0") == given.lstrip("0")
    if _NEEDLESS_SPACE.sub("", plain(expected)) == _NEEDLESS_SPACE.sub("", plain(given)):
        return True
    times = [_TIME.fullmatch(plain(text)) for text in (expected, given)]
    if times[0] and times[1] and ((times[0][2] and times[1][2]) or times[0][3] or times[1][3]):
        return _is_same_time(times[0], times[1])
    # As mathematics a word is a product of letters, which any of its anagrams would equal.
    if _WORDS.fullmatch(words := plain(as_arithmetic(expected))):
        return words.casefold() == plain(as_arithmetic(given)).casefold()
    return any(algebra.are_equal(*pair) for pair in dict.fromkeys(_readings(expected, given)))


def restates(answer: str, other: str) -> bool:
    """Whether `other` only restates `answer`: the same value, its rounding, or a value in another unit."""
    (value, units), (other_value, other_units) = (split_units(as_arithmetic(text)) for text in (answer, other))
    if units.measures and other_units.measures and not units.agree_with(other_units):
        return True
    return are_same(answer, other) or algebra.rounds_to(_expression(value), plain(other_value))


def _readings(expected: str, given: str) -> Iterator[tuple[str, str]]:
    """Yields the pairs of expressions that the expected and the given answer may stand for."""
    expected_value, expected_units = split_units(as_arithmetic(expected))
    given_value, given_units = split_units(as_arithmetic(given))
    if expected_units.agree_with(given_units):
        yield _expression(expected_value), _expression(given_value)
        # A question that asks for a percentage is often answered without the sign. Below 1, that would be a share.
        bare = [_expression(value.replace("%", "")) for value in (expected_value, given_value)]
        has_measures = expected_units.measures or given_units.measures
        has_one_sign = ("%" in expected_value) != ("%" in given_value)
        if has_one_sign and not has_measures and all(map(_AT_LEAST_ONE.fullmatch, bare)):
            yield bare[0], bare[1]
    # The k of "2k" and the m of "2 m" may be variables, and "3e-5" may have Euler's number.
    if all(re.search(r"(?<![A-Za-z\\])[A-Za-z]", text) and TEXT not in text for text in (expected, given)):
        spaced = [_expression(re.sub(r"(?<![\d.])(\d+e)([-+]\d)\b", r"\1 \2", text)) for text in (expected, given)]
        yield spaced[0], spaced[1]


def _expression(value: str) -> str:
    value = value.removeprefix(r"\approx")
    before, _, after = value.partition(r"\approx")
    if after:  # "1/3 is about 0.33" answers 1/3
        value = before if re.search(r"\d", before) else f"{before}={after}"
    return with_plain_numbers(value.replace("%", r" \times 10^{-2}"))


def _is_same_time(first: re.Match[str], second: re.Match[str]) -> bool:
    """Whether two times of day are the same. Either may leave out a.m. or p.m."""
    if int(first[2] or 0) != int(second[2] or 0):
        return False
    if not (first[3] and second[3]) and int(first[1]) == int(second[1]):
        return True
    return _hour(first) == _hour(second)


def _hour(time: re.Match[str]) -> int:
    """Returns a matched time's hour, from 0 to 23."""
    if not time[3]:
        return int(time[1])
    return int(time[1]) % 12 + (12 if time[3].lower() == "p" else 0)

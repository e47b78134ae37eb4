"""Whether a completion's final answer is the expected one, as an option or as a value."""

import functools

from rollout_service.rewards.answers.comparison import are_same
from rollout_service.rewards.answers.extraction import final_answers, reference_answer
from rollout_service.rewards.answers.notation import Option, normalized, option_in, plain
from rollout_service.rewards.answers.prose import LONGEST_ANSWER


def is_correct(reply: str, answer: str, *, is_cut_off: bool) -> bool:
    """Whether the reply, which is what follows the reasoning, ends with this answer and offers no other."""
    expected, wanted = _expected(answer)
    parts = final_answers(reply, is_option=wanted is not None, is_cut_off=is_cut_off)
    given = ", ".join(parts)
    if len(given) > LONGEST_ANSWER:
        return given.strip() == answer
    # Several parts are either a list, or one answer in several forms.
    return _matches(given, expected, wanted) or (
        len(parts) > 1 and all(_matches(part, expected, wanted) for part in parts)
    )


@functools.lru_cache(4096)
def _expected(answer: str) -> tuple[str, Option | None]:
    """Returns the expected answer normalized, and any option that it names.

    Cached, since a group's samples share it.
    """
    expected = normalized(reference_answer(answer))
    # A small letter by itself is a variable.
    return expected, None if plain(expected) in "abcdefghij" else option_in(plain(expected))


def _matches(given: str, expected: str, wanted: Option | None) -> bool:
    given = normalized(given)
    chosen = option_in(plain(given))
    if wanted and chosen:
        return wanted.letter == chosen.letter
    if wanted:
        return are_same(wanted.value, given)
    return are_same(expected, given) or (chosen is not None and are_same(expected, chosen.value))

"""Generated tasks, which need no file. The `train` and `test` splits share no problem."""

from collections.abc import Iterator
from typing import NamedTuple

from rollout_service.config.prompts import PromptsConfig
from rollout_service.core.seeds import derive, permutation
from rollout_service.prompts.fields import Records

_TEST_ONE_IN = 5
_LARGEST_TERM = 20
_WORDS = 2500
_SYLLABLES = [consonant + vowel for consonant in "bdgklmnprst" for vowel in "aeiou"]


class _Problem(NamedTuple):
    split_key: object  # problems with the same key fall in the same split
    question: str
    answer: int


def generate(config: PromptsConfig) -> Records:
    """The problems of `config.task` that fall in `config.split`."""
    problems = _arithmetic() if config.task == "arithmetic" else _letter_counting()
    wants_test = config.split == "test"
    chosen = (problem for problem in problems if _is_in_test(problem) == wants_test)
    for number, problem in enumerate(chosen, 1):
        record = {config.prompt_field: problem.question, config.answer_field or "answer": str(problem.answer)}
        yield f"row {number}", record


def _is_in_test(problem: _Problem) -> bool:
    return derive(problem.split_key) % _TEST_ONE_IN == 0


def _arithmetic() -> Iterator[_Problem]:
    for index in permutation(_LARGEST_TERM**2, 0).tolist():
        a = index // _LARGEST_TERM + 1
        b = index % _LARGEST_TERM + 1
        either_way_round = (min(a, b), max(a, b))
        yield _Problem(either_way_round, f"What is {a} + {b}?", a + b)


def _letter_counting() -> Iterator[_Problem]:
    for index in range(_WORDS):
        syllables = 3 + index % 4
        word = "".join(_SYLLABLES[derive(index, place) % len(_SYLLABLES)] for place in range(syllables))
        letter = word[derive(index) % len(word)]
        yield _Problem(word, f'How many times does the letter "{letter}" appear in "{word}"?', word.count(letter))

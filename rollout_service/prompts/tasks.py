"""Generated prompts, which need no file: our two toy tasks, and those of reasoning-gym."""

import ast
import contextlib
import difflib
from collections.abc import Iterator
from typing import NamedTuple

from rollout_service.config.prompts import PromptsConfig
from rollout_service.core.seeds import derive, permutation
from rollout_service.errors import ConfigError, describe
from rollout_service.prompts.fields import Records

_GYM_ROWS = 2000  # without a `limit`
_GYM_TEST_SEED = 2**30  # row i has the seed plus i, so the splits need seeds that are far apart
_TEST_ONE_IN = 5
_LARGEST_TERM = 20
_WORDS = 2500
_SYLLABLES = [consonant + vowel for consonant in "bdgklmnprst" for vowel in "aeiou"]


class _Problem(NamedTuple):
    split_key: object  # problems with the same key fall in the same split
    question: str
    answer: int


def generate(source: PromptsConfig) -> Records:
    """Yields the problems of the task that a set names. Our tasks' splits `train` and `test` share no problem."""
    if source.reasoning_gym:
        yield from _reasoning_gym(source)
        return
    problems = _arithmetic() if source.task == "arithmetic" else _letter_counting()
    chosen = (problem for problem in problems if _is_in_test(problem) == (source.split == "test"))
    for number, problem in enumerate(chosen, 1):
        record = {source.prompt_field: problem.question, source.answer_field or "answer": str(problem.answer)}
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
        word = "".join(_SYLLABLES[derive(index, each) % len(_SYLLABLES)] for each in range(syllables))
        letter = word[derive(index) % len(word)]
        yield _Problem(word, f'How many times does the letter "{letter}" appear in "{word}"?', word.count(letter))


def _reasoning_gym(source: PromptsConfig) -> Records:
    try:
        from reasoning_gym.factory import DATASETS, create_dataset
    except ImportError:
        raise ConfigError("prompts: `reasoning_gym` needs the extra rollout-service[reasoning-gym].") from None
    task = source.reasoning_gym or ""
    if task not in DATASETS:
        close = difflib.get_close_matches(task, DATASETS, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise ConfigError(f"reasoning-gym has no task {task!r}.{hint}")
    seed = _GYM_TEST_SEED if source.split == "test" else 0
    options = {"size": source.limit or _GYM_ROWS, "seed": seed} | source.args
    try:
        for number, entry in enumerate(create_dataset(task, **options), 1):
            record = {
                source.prompt_field: entry["question"],
                source.answer_field or "answer": entry["answer"],
                "metadata": _with_literal({"source_dataset": task} | entry["metadata"]),
            }
            yield f"row {number}", record
    except Exception as error:
        raise ConfigError(f"The reasoning-gym task {task} cannot be made: {describe(error)}") from None


def _with_literal(metadata: dict[str, object]) -> dict[str, object]:
    """Adds the metadata as a Python literal. A row's JSON turns tuples into lists, and some scorers compare them."""
    with contextlib.suppress(ValueError, SyntaxError):
        literal = repr(metadata)
        if ast.literal_eval(literal) == metadata:
            return metadata | {"python_literal": literal}
    return metadata

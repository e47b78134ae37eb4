"""Generated tasks, which need no file. The `train` and `test` splits share no problem."""

from collections.abc import Iterator

from rollout_service.config.schema import PromptsConfig
from rollout_service.core.seeds import derive, permutation

_Problem = tuple[object, str, int]  # what decides the split, the question, the answer
_SYLLABLES = [consonant + vowel for consonant in "bdgklmnprst" for vowel in "aeiou"]


def generate(config: PromptsConfig) -> Iterator[tuple[str, dict[str, str]]]:
    problems = _arithmetic() if config.task == "arithmetic" else _letter_counting()
    chosen = (problem for problem in problems if (derive(problem[0]) % 5 == 0) == (config.split == "test"))
    for number, (_, question, answer) in enumerate(chosen, 1):
        yield f"row {number}", {config.prompt_field: question, config.answer_field or "answer": str(answer)}


def _arithmetic() -> Iterator[_Problem]:
    for index in permutation(400, 0).tolist():
        a = index // 20 + 1
        b = index % 20 + 1
        yield (min(a, b), max(a, b)), f"What is {a} + {b}?", a + b


def _letter_counting() -> Iterator[_Problem]:
    for index in range(2500):
        word = "".join(_SYLLABLES[derive(index, place) % len(_SYLLABLES)] for place in range(3 + index % 4))
        letter = word[derive(index) % len(word)]
        yield word, f'How many times does the letter "{letter}" appear in "{word}"?', word.count(letter)

"""The letter of an option in a multiple-choice question."""

import re
from typing import NamedTuple

_LABEL = r"(?i:(?:the )?(?:correct )?(?:option|choice|answer)(?: is)?:? )?"
_FIRST = re.compile(
    rf"{_LABEL}(?:[(\[] ?([A-Ja-j]) ?[)\]][.:]?(?! ?[+=]|[(^_*/])|([A-Ja-j])$"
    r"|([A-J]) ?(?:[).:]|(?= \d| \\frac| \\sqrt)))(.*)"
)
_LAST = re.compile(r"(.*\S) \(([A-J])\)")
_ANOTHER = re.compile(r"\( ?[A-J] ?\)|(?:\bor|\band|[,;/]) ?[A-J](?:$|[ ).:,])|(?:^| )[A-J](?:\)|[.:] )|^[A-J]$")


class Option(NamedTuple):
    letter: str  # a capital
    value: str  # what is written beside it, if anything


def option_in(text: str) -> Option | None:
    """Of an undressed answer. None if it names no option, or several."""
    if match := _FIRST.fullmatch(text):
        option = Option((match[1] or match[2] or match[3]).upper(), match[4].strip())
    elif match := _LAST.fullmatch(text):
        option = Option(match[2], match[1])
    else:
        return None
    return None if _ANOTHER.search(option.value) else option

"""Turns the words that change a value into arithmetic."""

import re

from rollout_service.rewards.answers.notation import TEXT

_POWERS_OF_TEN = {
    "hundred": 2,
    "thousand": 3,
    "lakh": 5,
    "million": 6,
    "crore": 7,
    "billion": 9,
    "trillion": 12,
    "quadrillion": 15,
}
_CHINESE_POWERS = {"万": 4, "萬": 4, "亿": 8, "億": 8}
_PARTS = {"half": 2, "halve": 2, "third": 3, "fourth": 4, "fifth": 5, "sixth": 6, "seventh": 7, "eighth": 8}
_PARTS |= {"ninth": 9, "tenth": 10} | {f"{word}th": 10**power for word, power in _POWERS_OF_TEN.items()}
_OPERATIONS = (
    {word: rf"\times 10^{{{power}}}" for word, power in _POWERS_OF_TEN.items()}
    | {word: rf"\times \frac{{1}}{{{parts}}}" for word, parts in _PARTS.items()}
    | {"dozen": r"\times 12", "squared": "^{2}", "cubed": "^{3}", "factorial": "!", "pi": r"\pi"}
    | dict.fromkeys(("percent", "per cent", "pct"), "%")
)
_ABBREVIATIONS = {"k": "thousand", "K": "thousand", "M": "million", "mil": "million", "B": "billion", "bn": "billion"}
_SMALL_NUMBERS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty"),
)

_OPERATION = rf"(?ai:({'|'.join(_OPERATIONS)})s?)\b(?![- ]grade)"
_HALF = r"and a half\b"
_BELOW_ZERO = r"(?:degrees? )?below zero\b"
# A pattern for prose, where "5 third prizes" and "millions of" change no value.
VALUE_WORD = (
    rf"(?:(?i:{'|'.join(_POWERS_OF_TEN)}|dozen|percent)\b|(?:{'|'.join(_PARTS)})s\b|(?:squared|cubed|pi)\b"
    rf"|{_HALF}|{_BELOW_ZERO}|\\?%|(?i:[ap]\.?m\b\.?)|[{''.join(_CHINESE_POWERS)}])"
)
_GAP = f"[ {TEXT}]*"


def as_arithmetic(text: str) -> str:
    """Of an undressed answer. Other words stay."""
    text = re.sub(rf"(?i)^{_GAP}(?:the )?(?:final )?answer(?: is:?|:)", "", text)
    text = re.sub(rf"(?i)^{_GAP}(?:about|approximately|exactly|\\approx)(?![a-z])", "", text)
    text = re.sub(rf"(?i){TEXT}?\b(?:negative|minus)\b{_GAP}", "-", text).strip()
    text = re.sub(rf"(?i)^{TEXT}?half an? ", r"\\frac{1}{2} ", text)
    text = re.sub(rf"(?ai)^(-?){TEXT}?({'|'.join(_SMALL_NUMBERS)})(?= |$)", _small_number, text)
    text = re.sub(rf"(\d+){_GAP}{_HALF}", r"\1\\frac{1}{2}", text)
    text = re.sub(rf"^(.*\d.*)\b{_BELOW_ZERO}", r"-\1", text)
    text = re.sub(rf"(?<=\d)(?:{_GAP}(k|mil|bn)|(K))\b(?! ?[-+*/^=\\])|(¤ ?[\d.]+){_GAP}([KMB])\b", _spelled_out, text)
    # "2 million 500 thousand" is a sum.
    text = re.sub(rf"(?<=illion|ousand|undred){_GAP}(?=\d)", " + ", text)
    for sign, power in _CHINESE_POWERS.items():
        text = re.sub(rf"(?<=[\d}}]){_GAP}{sign}", rf" \\times 10^{{{power}}}", text)
    count = 1
    while count:  # since "hundred thousand" is two
        text, count = re.subn(rf"(?<=[\d}})]){_GAP}{_OPERATION}", _operation, text)
    return text


def _small_number(match: re.Match[str]) -> str:
    return f"{match[1]}{_SMALL_NUMBERS.index(match[2].lower())}"


def _spelled_out(match: re.Match[str]) -> str:
    return f"{match[3] or ''} {_ABBREVIATIONS[match[1] or match[2] or match[4]]}"


def _operation(match: re.Match[str]) -> str:
    return " " + _OPERATIONS[match[1].lower()]

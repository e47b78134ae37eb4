"""Reads the words beside a value: units, which are split off and compared, and words that change the value."""

import re
from collections import Counter
from typing import NamedTuple

from rollout_service.rewards.answers.notation import FOREIGN, TEXT

_METRIC = {"m": "meter metre", "g": "gram", "L": "liter litre", "s": "second", "J": "joule", "W": "watt"}
_METRIC |= {"N": "newton", "V": "volt", "Hz": "hertz", "Pa": "pascal", "eV": "electronvolt", "mol": "mole"}
_PREFIXES = {"": "", "n": "nano", "m": "milli", "c": "centi", "k": "kilo", "M": "mega", "G": "giga"}
_SPELLINGS = (
    *("s sec", "minute min", "hour hr h", "day", "week", "month", "year yr", "mL ml", "L l"),
    *("inch inches in", "foot feet ft", "yard yd", "mile mi", "pound lb £", "ounce oz", "ton tonne", "gallon gal"),
    *("dollar usd ¤", "cent", "euro €", "degree deg", "radian rad", "C celsius", "F fahrenheit", "K kelvin"),
    *("ohm Omega Ω", "BC BCE", "AD CE", "north", "south", "east", "west"),
)
_NAMES = {
    prefix + name: short + symbol
    for short, prefix in _PREFIXES.items()
    for symbol, names in _METRIC.items()
    for name in names.split()
}
_NAMES |= {symbol: symbol for symbol in _NAMES.values()}
_NAMES |= {name: names.split()[0] for names in _SPELLINGS for name in names.split()}
_RATES = {"mph": "mile/hour", "kph": "km/hour", "kmph": "km/hour"}
_POWER_BEFORE = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_POWER_AFTER = {"squared": 2, "cubed": 3}
_OFTEN_ALONE = ("degree", "dollar", "euro")  # for "degrees Celsius", or "dollars a day"

_NAME = "(?:" + "|".join(name for name in (*_NAMES, *_RATES) if name.isalpha() and name != "in") + r")s?\b"
KNOWN_UNIT = rf"(?:square |cubic )?{_NAME}(?:(?:/| per ){_NAME})?(?:\^\d|[²³])?"  # a pattern, for prose
_POWER = r"\^ ?(?:\{ ?(-?\d) ?\}|(-?\d))"
_WORD = (
    rf"(?<![A-Za-z\\])(?!(?i:or|and)\b)[A-Za-z][A-Za-z'.]*+|{FOREIGN}[A-Za-z]*+"
    r"|and(?= [a-z]{3})|\\(?:mu|Omega)\b|[µμΩ]|\([a-z]{3}[a-z ]*\)"
)
_PHRASE = re.compile(
    rf"(?<=[\d}})!%])(?P<gap>[ {TEXT}]*+)"
    rf"(?P<phrase>(?!and\b)(?:{_WORD})(?:{_WORD}|{_POWER}|\\cdot|[ /{TEXT}]|-(?=[a-z]{{3}}))*+)"
    r"(?=$|[,;)\]=]|\\\}|\\approx|(?i:or|and)\b)"
)
_FACTOR = re.compile(rf"([^\W\d]+|[/¤€£])[ {TEXT}]*(?:{_POWER}|(squared|cubed))?")
# With one of these, the words are no unit: they say something of the value.
_QUALIFIER = re.compile(
    r"(?i)\b(?:not|least|most|than|plus|minus|negative|root|power|doubled|halved|sin|cos|tan|log"
    r"|(?:hundred|thousand|[a-z]+illion|dozen)s?|times (?:two|three|four|five|ten))\b"
)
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


class Units(NamedTuple):
    measures: frozenset[tuple[str, int]]  # each with its power
    nouns: frozenset[str]  # such as "apple"

    def agree_with(self, other: "Units") -> bool:
        """Whether two answers have the same units. Either may leave its units out."""
        if not any(self) or not any(other):
            return True
        fewer, more = sorted((self.measures, other.measures), key=len)
        is_shortened = len(fewer) == 1 and fewer <= more and min(fewer)[0] in _OFTEN_ALONE
        return (fewer == more or is_shortened) and (self.nouns <= other.nouns or other.nouns <= self.nouns)


def split_units(text: str) -> tuple[str, Units]:
    """Splits a normalized answer into its value and its units. No unit is converted into another."""
    phrases = re.findall("[¤€£]", text)

    def take(match: re.Match[str]) -> str:
        if not _is_unit(match):
            return match[0]
        phrases.append(match["phrase"])
        return " "

    # In braces, pi ends a value as a digit does.
    value = _PHRASE.sub(take, re.sub("[¤€£]", "", text).replace(r"\pi", r"{\pi}"))
    value = value.replace(r"{\pi}", r"\pi ").replace(f"{TEXT}degrees", "")  # degrees inside an expression
    return value, _units_in(phrases)


def _is_unit(match: re.Match[str]) -> bool:
    """Whether the phrase after a number is a unit. Letters that are not set as text may be variables instead."""
    if _QUALIFIER.search(match["phrase"]):
        return False
    if TEXT in match[0] or re.search(FOREIGN, match[0]):
        return True
    words = re.findall(r"[^\W\d]+", match["phrase"].replace(r"\cdot", " "))
    is_noun = len(words[0]) > 2 and re.search("[aeiou]", words[0]) and words[0] not in "abcde"
    if is_noun and match["gap"]:
        return True
    value = re.split(r"[=,(]|\b(?:or|and)\b", match.string[: match.start()])[-1]
    if re.search("[A-Za-z]", re.sub(r"\\[a-z]+|(?<=\d)[eE](?=[-+\d])|x(?= ?10)", "", value)):
        return False
    if not match["gap"] and (words[0] == "mg" or (len(words[0]) == 1 and words[0] not in "mg")):
        return False
    return all(_measure(word) or word in (*_RATES, *_POWER_BEFORE, "per") for word in words)


def _measure(word: str) -> str | None:
    if len(word) <= 2 and word in _NAMES:
        return _NAMES[word]
    if len(word) == 1:
        return None
    return _NAMES.get(word) or _NAMES.get(word.lower()) or _NAMES.get(word.lower().removesuffix("s"))


def _units_in(phrases: list[str]) -> Units:
    measures: set[tuple[str, int]] = set()
    nouns = set()
    for phrase in phrases:
        phrase = re.sub(r"\w+", lambda word: _RATES.get(word[0], word[0]), phrase.replace(".", ""))
        powers: Counter[str] = Counter()
        sign = power = 1
        for word, braced, bare, after in _FACTOR.findall(phrase):
            if word in ("/", "per"):
                sign = -1
            elif word in _POWER_BEFORE:
                power = _POWER_BEFORE[word]
            elif measure := _measure(word):
                powers[measure] += sign * power * int(braced or bare or _POWER_AFTER.get(after, 1))
                power = 1
            elif word not in ("unit", "units", "cdot"):
                nouns.add(re.sub("e?s$|e$", "", word.lower()))
        measures |= powers.items()
    return Units(frozenset(measures), frozenset(nouns))


def as_arithmetic(text: str) -> str:
    """Rewrites the words that change a normalized answer's value, such as "million", as arithmetic. Others stay."""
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

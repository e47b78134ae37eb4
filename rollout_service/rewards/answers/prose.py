"""Finds an answer that nothing marks: what follows the last "the answer is", or else the last value."""

import re

from rollout_service.rewards.answers.notation import FOREIGN
from rollout_service.rewards.answers.units import KNOWN_UNIT
from rollout_service.rewards.answers.words import VALUE_WORD

LONGEST_ANSWER = 1000  # in characters
_NEAR = 60  # characters from "the answer is" to its value

_MATH = (
    r"\$\$[^$]++\$\$|(?<![\\\d])\$(?:\\\$|[^$\n]){1,300}+\$(?!\d)"
    r"|\\\((?:[^\\\n]|\\[^()])++\\\)|\\\[(?:[^\\]|\\[^\[\]])++\\\]"
)
_DIGITS = r"(?:\d{1,3}(?:(?:[, \u2009\u202f]|\\,|\{,\}|,\\!)\d{3}(?!\d)){1,20}+|\d++)(?:\.\d++)?|\.\d++"
_POWER = r"\^(?:\{[^{}]{1,20}\}|\(?[-+\u2212]?\d++\)?)|[⁻⁰¹²³⁴-⁹]++"
_COMMAND = r"\\(?:[dt]?frac|sqrt|pi)(?:\{(?:[^{}]|\{[^{}]*+\}){1,50}+\}){0,2}|[π¼-¾⅐-⅞]|√\d++"
_TERM = rf"(?:(?:{_DIGITS})(?:[eE][-+\u2212]?\d++)?(?: \d++/\d++|{_COMMAND})?|{_COMMAND})(?:{_POWER})?"
_OPERATOR = r"(?: ?(?:[-+*/\u00d7·÷\u2212]|\\times|\\cdot) ?| ?x ?(?=10\D)|:(?=\d))"
_EXPRESSION = rf"(?:[-\u2212]?(?:\\?\$|[€£]))?[-\u2212]?{_TERM}(?:{_OPERATOR}{_TERM}){{0,20}}"
_TUPLE = rf"[(\[]{_EXPRESSION}(?:, {_EXPRESSION}){{1,9}}+[)\]]"
_QUALIFIER = r"(?:\b(?i:not|negative|minus|(?:more|less|greater|fewer) than) )?"
_VALUE = re.compile(
    rf"{_QUALIFIER}(?:{_MATH}|(?<![A-Za-z\d_.^])(?:{_TUPLE}|{_EXPRESSION}))(?:[kKMB]\b|(?: ?{VALUE_WORD}){{1,3}})?"
    rf"(?: ?{KNOWN_UNIT})?"
)
# "A" and "I" are words too.
_LETTER = re.compile(r"(?:\bnot \(?)?(?:(?<![\w'])(?![AI] (?!or\b|and\b|is\b)[a-z])[A-J](?![\w'])|(?<!\w)\([a-j]\))")
_LABELLED = re.compile(r"\(?[A-J][).:] (?!is\b).*")
_STATEMENT = re.compile(
    r"(?i)(?:(?<!this )(?<!that )\banswer\b[^.\n:=\d$]{0,40}?(?:\b(?:is|(?<!would )be)\b|[:=])|答案[是为\uff1a:]"
    r"|\b(?:no|wait|actually|sorry|oops)[,.!]* (?:it is|it's|it should be|I meant?)\b)"
    r"[\s:*]*+(?!1\. +\w)"  # that would begin a list of steps
    r"(?!(?:indeed |also )?(?:correct|right|reasonable|valid|consistent|verified|confirmed|based|unique)\b)"
)
_JOINT = re.compile(
    r"(?i)(?: [a-z]+(?= or))?[\s$*()}]*(?:[,;/]|,? ?(?:and|或者?|или|or(?: maybe| perhaps| possibly)?))"
    r"(?:[\s$*(]|option|[a-z] ?=|\\text\{)*"
)
_EQUALS = re.compile(r"[ )]*=\s*")
_PROSE = re.compile(
    r"(?<![\\{A-Za-z])(?!(?:and|or|sqrt|sin|cos|tan|log|exp)\b)"
    r"(?:(?:[A-Za-z]{3,}|[Ss]o|is|as|it|we|to|of|I)\b|[A-Za-z]\w+ \d)"
    rf"|\n|\.\s|:(?! ?\d)|{FOREIGN}"
)
_NOUN_AT_END = re.compile(r"(?:(?<=[\d}])|(?<=\b[a-z])|(?<=\\pi)) [a-z]{3,}\.?$")
_TEXT_COMMAND = re.compile(r"\\(?:text|math)\w*\{[^{}]*\}")


def answer_in(text: str, *, is_option: bool) -> str:
    """The whole text, if that is an expression and no prose."""
    text = text.strip().removeprefix("=").rstrip(",;")
    if not is_option and _is_expression(text):
        return text
    if stated := stated_answer(text, is_option=is_option):
        return stated
    if is_option and _LABELLED.fullmatch(text):
        return text
    values = list((_LETTER if is_option else _VALUE).finditer(text))
    return _listed_with(values, len(values) - 1) if values else text


def stated_answer(text: str, *, is_option: bool, at_once: bool = False) -> str:
    """Empty if none is stated. With `at_once`, no other words may stand before the value."""
    statements = list(_STATEMENT.finditer(text))
    if not statements:
        return ""
    rest = text[statements[-1].end() :][:LONGEST_ANSWER]
    values = list((_LETTER if is_option else _VALUE).finditer(rest))
    if not values:
        return "" if at_once or not re.fullmatch(r"\w+\W*", rest) else rest
    lead = rest[: values[0].start()]
    if len(lead) > _NEAR or re.search(r"\w" if at_once else r"\.\s", lead):
        return ""
    sentence = re.split(r"[.!]\s|[\n。]", rest)[0].rstrip("!,; ")
    is_heading = statements[-1][0].rstrip("* \n").endswith(":") and len(lead.split()) > 1
    if is_heading and not is_option and values[-1].start() > len(sentence):  # a worked solution follows it
        return ""
    if not is_option and values[0].end() <= len(sentence) and _is_expression(sentence):
        return sentence
    index = 0
    while _is_followed_by(_EQUALS, values, index):
        index += 1
    return _listed_with(values, index)


def _is_expression(text: str) -> bool:
    """One noun may follow it, as its unit."""
    return len(text) <= LONGEST_ANSWER and not _PROSE.search(_NOUN_AT_END.sub("", _TEXT_COMMAND.sub("", text)))


def _listed_with(values: list[re.Match[str]], index: int) -> str:
    first = last = index
    while first and _is_followed_by(_JOINT, values, first - 1):
        first -= 1
    while _is_followed_by(_JOINT, values, last):
        last += 1
    text = values[index].string
    if last == first + 1 and _gap(values, first) == ", " and re.match(r" [a-z]", text[values[last].end() :]):
        return values[index][0]  # two clauses, as in "after she ate 5, 18 were left"
    return ", ".join(value[0] for value in values[first : last + 1])


def _is_followed_by(pattern: re.Pattern[str], values: list[re.Match[str]], index: int) -> bool:
    if index + 1 == len(values):
        return False
    gap = _gap(values, index)
    return len(gap) <= _NEAR and pattern.fullmatch(gap) is not None


def _gap(values: list[re.Match[str]], index: int) -> str:
    return values[index].string[values[index].end() : values[index + 1].start()]

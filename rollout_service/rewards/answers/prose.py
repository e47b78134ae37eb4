"""Finds answers in sentences: what "the answer is" or "Answer:" introduces, the last value, and hedges."""

import itertools
import re
from typing import Literal, NamedTuple

from rollout_service.rewards.answers.notation import FOREIGN
from rollout_service.rewards.answers.units import KNOWN_UNIT, VALUE_WORD

LONGEST_ANSWER = 1000  # in characters
_NEAR = 60  # the most characters between two values of one list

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
BOUND = r"(?i:not|(?:more|less|greater|fewer) than) "
_QUALIFIER = rf"(?:\b(?:{BOUND}|(?i:negative|minus) ))?"
_VALUE = re.compile(
    rf"{_QUALIFIER}(?:{_MATH}|(?<![A-Za-z\d_.^])(?:{_TUPLE}|{_EXPRESSION}))(?:[kKMB]\b|(?: ?{VALUE_WORD}){{1,3}})?"
    rf"(?: ?{KNOWN_UNIT})?"
)
# "A" and "I" are words too.
_LETTER = re.compile(r"(?:\bnot \(?)?(?:(?<![\w'])(?![AI] (?!or\b|and\b|is\b)[a-z])[A-J](?![\w'])|(?<!\w)\([a-j]\))")
_STATEMENT = re.compile(
    r"(?im)(?:(?<!this )(?<!that )\b(?:answer|correct (?:option|choice))\b"
    r"(?:[^.\n:=\d$]{0,40}?\b(?:is|(?<!would )be)\b|(?: (?:to|for|in|\()[^.\n:=\d$]{0,40})?[ *}]*[:=])"
    r"|^[#* ]{0,9}(?:final )?answer\**$|答案[是为\uff1a:]"
    r"|\b(?:no|wait|actually|sorry|oops)[,.!]* (?:it is|it's|it should be|I meant?)\b)"
    r"[\s:*]*+(?!1\. +\w)"  # that would begin a list of steps
    r"(?!(?:indeed |also )?(?:correct|right|reasonable|valid|consistent|verified|confirmed|based|unique)\b)"
)
_SENTENCE_END = re.compile(r"[.!]\s|[\n。]")
_CLAUSE = re.compile(r",? \(?(?:because|since|when|where|if)\b")
_AFTERTHOUGHT = re.compile(rf"{_CLAUSE.pattern}|,? \(?(?:as|which|at|for)\b")
_ROUGHLY = re.compile(r"about|approx|around|roughly|≈")
_ADVERBS = re.compile(r"(?:\W|\b(?:[a-z]+ly|therefore|thus|then|indeed|just|in fact)\b)*+")
_VERDICT = re.compile(r"[A-Z]\w*|yes|no|true|false|none")  # unlike "the answer is boxed"
_VERB_BEFORE = re.compile(r"(?i)(?:\b(?:is|are|be|equals|equal to|get|option|choice)|[=:])[\s:*(]*\Z")
_VERB_BETWEEN = re.compile(r" (?:is|equals|(?:could|might|may) be)(?: [a-z]+){0,2}[\s:*]+")
# Such as $k$, $f(x)$, $a_1$ or $\angle ABC$.
_NAME = re.compile(r"(?:\$|\\\()(?!\\pi|\\infty)(?:[A-Za-z\\(), ]|_\{?\w++\}?)+(?:\$|\\\))")
_VARIABLE = re.compile(r"(?:\$(?!\d)|\\\().*(?<![\\A-Za-z])[A-Za-z]")
_JOINT = re.compile(r"(?i)[\s$*()}]*(?:[,;/]|,? ?and)(?:[\s$*(]|option|[a-z] ?=|\\text\{)*")
DOUBT = r"or|maybe|perhaps|possibly|alternatively|(?:could|might|may)(?: also)? be|或者?|или"
# Between two values: the first one's unit, a word of doubt, and only words that lead up to the second.
_LEADING_UP = r"(?:\W|\\text|\b(?:but|and|else|even|it|the|final|answer|option|is|s|[a-z](?=\W*(?:=|is\b)))\b)*+"
_HEDGE = re.compile(rf"(?i)\W*(?:[a-z]+)??{_LEADING_UP}(?:\b(?:{DOUBT})\b{_LEADING_UP})+")
_DOUBT = re.compile(rf"(?i)\b(?:{DOUBT})\b")
_CLAUSE_END = re.compile(r"(?: [a-z]+)?[ *)]*(?:[.,!?\n]|\Z)")
_EQUALS = re.compile(r"[ )]*=\s*")
_PROSE = re.compile(
    r"(?<![\\{A-Za-z])(?!(?:and|or|sqrt|sin|cos|tan|log|exp)\b)"
    r"(?:(?:[A-Za-z]{3,}|[Ss]o|is|as|it|we|to|of|I)\b|[A-Za-z]\w+ \d)"
    rf"|\n|\.\s|:(?! ?\d)|\bor\W*\Z|{FOREIGN}"
)
_NOUN_AT_END = re.compile(r"(?:(?<=[\d}])|(?<=\b[a-z])|(?<=\\pi)) [a-z]{3,}\.?$")
_TEXT_COMMAND = re.compile(r"\\(?:text|math)\w*\{[^{}]*\}")


class Answer(NamedTuple):
    """An answer that a completion gives, and where it stands."""

    kind: Literal["box", "tag", "line", "prose"]
    start: int
    end: int
    content: str  # empty if it was cut off


class Statement(NamedTuple):
    """A sentence that gives an answer."""

    start: int  # of its "answer is"
    answer: Answer
    is_definite: bool  # unlike a description of the answer, a rough value, or one that was picked from several
    context: str  # its other words, unless it opens with the answer


def statements(text: str, start: int, *, is_option: bool) -> list[Statement]:
    """Returns the answers that the text states in sentences such as "the answer is", from `start` on."""
    found = list(_STATEMENT.finditer(text, start))
    limits = [each.start() for each in found[1:]] + [len(text)]
    stated = (_statement(each, limit, is_option=is_option) for each, limit in zip(found, limits, strict=False))
    return [each for each in stated if each]


def last_value(text: str, *, is_option: bool, is_cut_off: bool) -> Answer | None:
    """Returns the text's last value, with any listed beside it. Cut-off working has none: that is only a step."""
    values = _values_in(text, is_option=is_option)
    if not values or (is_cut_off and _SENTENCE_END.search(text[: values[-1].start()].lstrip())):
        return None
    unnamed = (index for index in reversed(range(len(values))) if not _is_name(values[index]))
    return _listed_with(values, next(unnamed, len(values) - 1))


def hedges(text: str, start: int, end: int, *, is_option: bool) -> tuple[list[str], list[str]]:
    """Returns the alternatives offered before and after the answer in this span: "it is 3 or", "or maybe 4"."""
    head = text[max(start - 2 * _NEAR, 0) : start]
    before = []
    if _DOUBT.search(head):
        for value in _values_in(head, is_option=is_option)[-1:]:
            gap = head[value.end() :]  # in "2x = 6, or x =", the word means "that is"
            if _follows_verb(value) and "=" not in gap and _HEDGE.fullmatch(gap):
                before.append(value[0])
    tail = text[end : end + LONGEST_ANSWER]
    after: list[str] = []
    position = hedged = 0
    for value in _values_in(tail, is_option=is_option) if _DOUBT.search(tail) else []:
        gap = tail[position : value.start()]
        position = value.end()
        # A new sentence may begin another method, as in "Alternatively, 24 / 2 gives it".
        if not _lists(gap) or (_SENTENCE_END.search(gap) and not _CLAUSE_END.match(tail, position)):
            break
        after.append(value[0])
        hedged = len(after) if _DOUBT.search(gap) else hedged
    return before, after[:hedged]


def _statement(opening: re.Match[str], limit: int, *, is_option: bool) -> Statement | None:
    """Reads one stated answer: the value right after "the answer is", or else the sentence's last after a verb."""
    offset = opening.end()
    rest = opening.string[offset : min(limit, offset + LONGEST_ANSWER)]

    def stated(answer: Answer, is_definite: object, context: str = "") -> Statement:
        placed = answer._replace(start=offset + answer.start, end=offset + answer.end)
        return Statement(start=opening.start(), answer=placed, is_definite=bool(is_definite), context=context)

    values = _values_in(rest, is_option=is_option)
    may_describe = re.search(r"(?i)\b(?:is|be)[\s*]*\Z", opening[0])  # as in "the answer is given modulo 7"
    if not values:
        if not (word := re.fullmatch(r"(\w+)\W*", rest)):
            return None
        # An option's letter after its value, or its value after the letter, is the same answer.
        is_definite = word[1].isalpha() and is_option == (len(word[1]) == 1)
        return stated(_opening_with(word[1]), is_definite and (not may_describe or _VERDICT.fullmatch(word[1])))
    lead = rest[: values[0].start()]
    opens = not re.search(r"\w", lead)
    runs_on = opens or (_follows_verb(values[0]) and ". " not in lead)  # as into a formula on a line of its own
    sentence_end = _SENTENCE_END.search(rest, values[0].end() if runs_on else 0)
    whole = sentence = rest[: sentence_end.start() if sentence_end else None].rstrip(".!,; ")
    own = [value for value in values if value.start() < len(sentence)]
    label = opening.string[max(opening.start() - 6, 0) : offset]
    is_heading = not is_option and not re.search(r"(?i)\b(?:is|be|final)\b", label) and len(lead.split()) > 1
    if not own or (is_heading and len(own) < len(values)):  # a worked solution follows such a heading
        return None
    number = next((value for value in own if not _VARIABLE.match(value[0])), own[-1])
    if clause := (_AFTERTHOUGHT if opens or _follows_verb(number) else _CLAUSE).search(sentence, number.end()):
        sentence = sentence[: clause.start()]
        own = [value for value in own if value.start() < len(sentence)]
    if not is_option and is_expression(sentence):
        return stated(_opening_with(sentence), not _ROUGHLY.match(sentence.lstrip("$\\( ")))
    said = [0] if opens else [index for index, value in enumerate(own) if _follows_verb(value)]
    index = said[-1] if said else next((index for index, value in enumerate(own) if not _is_name(value)), 0)
    while index + 1 < len(values) and _EQUALS.fullmatch(_gap(values, index)):
        index += 1
    answer = _listed_with(values, index)
    is_alone = len(own) == 1 and not _ROUGHLY.search(lead) and not _CLAUSE.search(lead)
    is_given = said or (is_alone and (not may_describe or _ADVERBS.fullmatch(lead)))
    return stated(answer, is_given, "" if opens else f"{whole[: answer.start]} {whole[answer.end :]}")


def _opening_with(content: str) -> Answer:
    return Answer(kind="prose", start=0, end=len(content), content=content)


def _values_in(text: str, *, is_option: bool) -> list[re.Match[str]]:
    """Finds the values or option letters in the text. A sentence's subject, as in "$a + b$ is 17", is left out."""
    values = list((_LETTER if is_option else _VALUE).finditer(text))
    subjects = {
        value
        for value, following in itertools.pairwise(values)
        if _VARIABLE.match(value[0]) and _VERB_BETWEEN.fullmatch(text, value.end(), following.start())
    }
    return [value for value in values if value not in subjects]


def _follows_verb(value: re.Match[str]) -> bool:
    return _VERB_BEFORE.search(value.string, max(value.start() - 20, 0), value.start()) is not None


def _is_name(value: re.Match[str]) -> bool:
    """Whether a formula only names what is asked for, as in "17 such $k$" and "the value of $x + y$"."""
    if value.string.endswith(" of ", 0, value.start()):
        return _VARIABLE.match(value[0]) is not None
    return _NAME.fullmatch(value[0]) is not None and not _follows_verb(value)


def is_expression(text: str) -> bool:
    """Whether the text is mathematics and no prose. One noun may follow it, as its unit."""
    return len(text) <= LONGEST_ANSWER and not _PROSE.search(_NOUN_AT_END.sub("", _TEXT_COMMAND.sub("", text)))


def _listed_with(values: list[re.Match[str]], index: int) -> Answer:
    first = last = index
    while first and _lists(_gap(values, first - 1)):
        first -= 1
    while last + 1 < len(values) and _lists(_gap(values, last)):
        last += 1
    text = values[index].string
    if last == first + 1 and _gap(values, first) == ", " and re.match(r" [a-z]", text[values[last].end() :]):
        first = last = index  # two clauses, as in "after she ate 5, 18 were left"
    content = ", ".join(value[0] for value in values[first : last + 1])
    return Answer(kind="prose", start=values[first].start(), end=values[last].end(), content=content)


def _lists(gap: str) -> bool:
    return len(gap) <= _NEAR and bool(_JOINT.fullmatch(gap) or _HEDGE.fullmatch(gap))


def _gap(values: list[re.Match[str]], index: int) -> str:
    return values[index].string[values[index].end() : values[index + 1].start()]

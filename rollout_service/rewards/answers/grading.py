"""Finds a completion's final answer, and decides whether it is the expected one, as an option or as a value.

The final answer is the last box, answer tag, `####` line or stated answer, with any that are listed beside it.
A completion may be very long, so each pattern that is tried on all of it must take linear time.
"""

import functools
import re

from rollout_service.rewards.answers import prose
from rollout_service.rewards.answers.comparison import are_same, restates
from rollout_service.rewards.answers.notation import Option, normalized, option_in, plain
from rollout_service.rewards.answers.prose import LONGEST_ANSWER, Answer
from rollout_service.rewards.answers.units import KNOWN_UNIT, VALUE_WORD

_OPENING = re.compile(
    r"(?P<box>\\(?:boxed|fbox)(?![a-z])\s*+)|(?P<tag><answer>)|(?:^[ \t]*+A:|(?<!#)####(?!#))[ \t]*+(?=\S)",
    re.MULTILINE,
)
_BRACE = re.compile(r"\\.|[{}]")
_UNBRACED = re.compile(r"[^\s$]*")  # as in "$\boxed 5$"
_TAG_END = re.compile(r"</answer>|(?P<again>(?=<answer>))|\Z")
_PLAIN_NUMBER = re.compile(r"\$?-?\d[\d,]*+(?:\.\d++)?\.?")
_LAST_TAG = re.compile(r"</\w++>\s*+\Z")  # such as a stop string

_LONGEST_GAP = 80  # characters between two answers of one list
_CORRECTION = re.compile(
    r"(?i)\b(?:no(?=[,.!:])|wait|actually|rather|instead|oops|sorry"
    r"|correction|mistake|wrong|incorrect|I meant?|should be)\b"
)
_HEDGE = re.compile(rf"(?i)\b(?:{prose.DOUBT}|otherwise)\b")
_RETRACTION = re.compile(  # a retraction opens a sentence, unlike a remark on what others get wrong
    r"(?i)(?:^|[.!?\n])[^\w.!?\n]{0,20}(?:(?:but|oh|hm+),? )?"
    r"(?:no(?=[,.!:]| wait)|wait|actually|oops|sorry|correction|that(?: i|')s (?:wrong|incorrect))\b"
)
# What stands before "answer" when a sentence concludes, unlike "if they differ, the" or "a mistake is to say the".
_CONCLUDING = re.compile(
    r"(?i)(?:\A|[.!?\n]|\b(?:so|thus|therefore|hence|final)\b|\b(?:since|because)\b[^.\n]*,)"
    r"\W*(?:(?:the|my|our|correct|right|best)\W+)*\Z"
)
_DECLARATION = re.compile(r"(?i)(?:(?:the|my) )?(?P<final>final )?answer(?: is)?\W*\Z")
_CONCLUSION = re.compile(
    r"(?i)\b(?:so|thus|therefore|hence|then|final|giv(?:es|ing)|but|however|hm+|answer|total|sum|it is)\b"
)
_JOINED_IN_A_SENTENCE = re.compile(r"[^.\n]*(?:[,;]|\band\b)[^.\n]*")
_WORD = re.compile(r"(?i)(?<![\\a-z])(?!and\b|option\b|case\b)[a-z]{3}")
_END_OF_MATH = r"(?:[\s$*]|\\[)\], ]|\\text\{)*+"
# Outside a box, these two name the unit that the question asked for.
_WORD_AFTER = re.compile(rf"{_END_OF_MATH}(?!dozen|\\?%)((?:{VALUE_WORD} ?)+)")
_UNIT_AFTER = re.compile(rf"{_END_OF_MATH}({KNOWN_UNIT}|\\?%)")
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_RELATION = re.compile(r"[=<>]|\\(?:[lg]eq?|ll|gg|neq?|equiv)\b")
_LABELLED = re.compile(r"\(?[A-J][).:] (?!is\b).*")


def is_correct(reply: str, answer: str, *, is_cut_off: bool) -> bool:
    """Whether the reply, which is what follows the reasoning, ends with this answer and offers no other."""
    expected, wanted = _expected(answer)
    parts = _final_answers(reply, is_option=wanted is not None, is_cut_off=is_cut_off)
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
    expected = normalized(_reference_answer(answer))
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


def _final_answers(text: str, *, is_option: bool, is_cut_off: bool = False) -> list[str]:
    """Returns the text's last answer, with any that are offered beside it. `is_option` looks for an option's letter."""
    text = _LAST_TAG.sub("", text).strip()
    answers = _marked_answers(text)
    if not answers and not is_option and prose.is_expression(text):
        return [text.removeprefix("=").rstrip(",;")]
    answers += _statements_after(answers[-1] if answers else None, text, is_option=is_option)
    if not answers:
        if is_option and _LABELLED.fullmatch(text):
            return [text]
        last = prose.last_value(text, is_option=is_option, is_cut_off=is_cut_off)
        if not last:
            return [text]
        answers = [last]
    listed = _last_list(answers, text)
    parts = [_content(each, text, is_option=is_option) for each in listed]
    if not all(parts):
        return []
    before, after = prose.hedges(text, listed[0].start, listed[-1].end, is_option=is_option)
    before = _other_than(parts[0], listed[0], before, text)
    return list(dict.fromkeys([*before, *parts, *_other_than(parts[-1], listed[-1], after, text)]))


def _reference_answer(text: str) -> str:
    """Returns the answer in a data set's reference, which is either the answer alone or a worked solution."""
    is_solution = _OPENING.search(text) or text.count("$") - text.count("\\$") >= 2
    return (", ".join(_final_answers(text, is_option=False)) if is_solution else "") or text


def _other_than(content: str, answer: Answer, values: list[str], text: str) -> list[str]:
    """Returns those of `values` that do not just restate the answer, whose unit may stand outside its box."""
    if not values:
        return []
    currency = "\\$" if text.endswith("\\$", 0, answer.start) else ""
    unit = _UNIT_AFTER.match(text, answer.end)
    whole = normalized(f"{currency}{content[: prose.LONGEST_ANSWER]} {unit[1] if unit else ''}")
    return [value for value in values if not restates(whole, normalized(value))]


def _marked_answers(text: str) -> list[Answer]:
    found: list[Answer] = []
    position = 0
    while opening := _OPENING.search(text, position):
        position = opening.end()
        if opening["box"]:
            content, position = _box(text, position)
            if content is None or content.strip():  # an empty one only repeats the instructions
                found.append(Answer(kind="box", start=opening.start(), end=position, content=content or ""))
        elif opening["tag"]:
            closing = _TAG_END.search(text, position)
            assert closing
            content = text[position : closing.start()].strip()
            if content and closing["again"] is None:  # or the text only spoke of the tag
                found.append(Answer(kind="tag", start=opening.start(), end=closing.end(), content=content))
            position = closing.end()
        else:
            line = text[position : position + prose.LONGEST_ANSWER].partition("\n")[0].rstrip()
            end = position + len(line)
            # Chat models use #### for headings too.
            is_last = end == len(text) and not _OPENING.search(line)
            if is_last and found and found[-1].kind != "line":
                is_last = prose.is_expression(line)
            if is_last or _PLAIN_NUMBER.fullmatch(line):
                found.append(Answer(kind="line", start=opening.start(), end=end, content=line))
    return found


def _statements_after(marked: Answer | None, text: str, *, is_option: bool) -> list[Answer]:
    """Returns the answers that sentences state. After a marked answer, only a conclusion or a retraction counts."""
    stated = prose.statements(text, marked.end if marked else 0, is_option=is_option)
    if not marked:
        return [each.answer for each in stated]
    retraction = _RETRACTION.search(text[marked.end :])
    # A box with a relation is a step on the way, which a closing sentence may well quote.
    numbers = set() if _RELATION.search(marked.content) else set(_NUMBER.findall(marked.content))
    answers = []
    for each in stated:
        is_retracted = retraction and marked.end + retraction.start() <= each.start
        concludes = is_retracted or _CONCLUDING.search(text[max(marked.end, each.start - _LONGEST_GAP) : each.start])
        # "The answer is not 16" takes back only a 16.
        is_a_bound = re.match(prose.BOUND, each.answer.content) and marked.content not in each.answer.content
        if concludes and each.is_definite and not is_a_bound and numbers.isdisjoint(_NUMBER.findall(each.context)):
            answers.append(each.answer)
    return answers


def _box(text: str, start: int) -> tuple[str | None, int]:
    """Returns a box's content, or None if the box was cut off, and the position at which it ends."""
    if not text.startswith("{", start):
        unbraced = _UNBRACED.match(text, start)
        assert unbraced
        return unbraced[0] or None, unbraced.end()
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start + 1 : brace.start()], brace.end()
    return None, len(text)


def _last_list(answers: list[Answer], text: str) -> list[Answer]:
    first = len(answers) - 1
    while first and _are_listed(answers[first - 1], answers[first], text):
        first -= 1
    return answers[first:]


def _are_listed(before: Answer, after: Answer, text: str) -> bool:
    """Whether two consecutive answers form a list, so that the second does not replace the first.

    Two that are each called "the answer" count as alike, unless only the second is final or only one is an option.
    """
    first, second = (_DECLARATION.search(text, max(each.start - 30, 0), each.start) for each in (before, after))
    if first and second and (first["final"] or not second["final"]):
        is_option = [
            option_in(plain(normalized(each.content[: prose.LONGEST_ANSWER]))) is not None for each in (before, after)
        ]
        return _joins(text[before.end : second.start()], are_alike=is_option[0] == is_option[1])
    return _joins(text[before.end : after.start], are_alike=before.kind == after.kind)


def _joins(gap: str, *, are_alike: bool) -> bool:
    """Whether the text between two answers lists both. If not, the second replaces the first."""
    if len(gap) > _LONGEST_GAP or _CORRECTION.search(gap):
        return False
    if _HEDGE.search(gap):
        return True
    if not are_alike or _CONCLUSION.search(gap):
        return False
    return bool(_JOINED_IN_A_SENTENCE.fullmatch(gap)) or not _WORD.search(gap)


def _content(answer: Answer, text: str, *, is_option: bool) -> str:
    if answer.kind in ("tag", "line"):
        return ", ".join(_final_answers(answer.content, is_option=is_option))
    word = _WORD_AFTER.match(text, answer.end) if answer.kind == "box" and answer.content else None
    return f"{answer.content} {word[1]}" if word else answer.content

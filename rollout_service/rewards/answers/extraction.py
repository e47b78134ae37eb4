"""Finds the final answer: the last box, answer tag or `####` line, with any others that are listed beside it.

A completion may be very long, so each pattern that is tried on all of it must take linear time.
"""

import re
from typing import Literal, NamedTuple

from rollout_service.rewards.answers import prose
from rollout_service.rewards.answers.words import VALUE_WORD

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
_HEDGE = re.compile(r"(?i)\b(?:or|maybe|perhaps|possibly|alternatively|otherwise|(?:could|might|may)(?: also)? be)\b")
_RETRACTION = re.compile(  # it opens a sentence, unlike a remark on what others get wrong
    r"(?i)(?:^|[.!?\n])[^\w.!?\n]{0,20}(?:(?:but|oh|hm+),? )?"
    r"(?:no(?=[,.!:]| wait)|wait|actually|oops|sorry|correction|that(?: i|')s (?:wrong|incorrect))\b"
)
_CONCLUSION = re.compile(
    r"(?i)\b(?:so|thus|therefore|hence|then|final|giv(?:es|ing)|but|however|hm+|answer|total|sum|it is)\b"
)
_JOINED_IN_A_SENTENCE = re.compile(r"[^.\n]*(?:[,;]|\band\b)[^.\n]*")
_WORD = re.compile(r"(?i)(?<![\\a-z])(?!and\b|option\b|case\b)[a-z]{3}")
_END_OF_MATH = r"(?:[\s$*]|\\[)\], ]|\\text\{)*+"
# Outside a box, these two name the unit that the question asked for.
_WORD_AFTER = re.compile(rf"{_END_OF_MATH}(?!dozen|\\?%)((?:{VALUE_WORD} ?)+)")
# A decimal after "or" is most often the same value, rounded.
_HEDGE_AFTER = re.compile(
    rf"{_END_OF_MATH}[,(]? ?or (?:maybe |perhaps )?\$?(-?\d++(?:/\d++)?)\$?\)?(?:\.(?!\d)|$)", re.M
)


class _Marked(NamedTuple):
    kind: Literal["box", "tag", "line"]
    start: int
    end: int
    content: str | None  # None if it was cut off


def final_answer(text: str, *, is_option: bool) -> str:
    """Empty if there is none. Several are joined by commas. `is_option` says that a letter is looked for."""
    text = _LAST_TAG.sub("", text)
    marked = _marked_answers(text)
    if not marked:
        return prose.answer_in(text, is_option=is_option)
    rest = text[marked[-1].end :]
    is_revised = _RETRACTION.search(rest) or "final answer" in rest.lower()
    if is_revised and (revised := prose.stated_answer(rest, is_option=is_option, at_once=True)):
        return revised
    listed = [_content(each, text, is_option=is_option) for each in _last_list(marked, text)]
    if not all(listed):
        return ""
    if hedge := _HEDGE_AFTER.match(rest):
        listed.append(hedge[1])
    return ", ".join(dict.fromkeys(listed))


def reference_answer(text: str) -> str:
    """A data set has either the answer alone, or a worked solution."""
    is_solution = _OPENING.search(text) or text.count("$") - text.count("\\$") >= 2
    return (final_answer(text, is_option=False) if is_solution else "") or text


def _marked_answers(text: str) -> list[_Marked]:
    found: list[_Marked] = []
    position = 0
    text_end = len(text.rstrip())
    while opening := _OPENING.search(text, position):
        position = opening.end()
        if opening["box"]:
            content, position = _box(text, position)
            if content is None or content.strip():  # an empty one only repeats the instructions
                found.append(_Marked(kind="box", start=opening.start(), end=position, content=content))
        elif opening["tag"]:
            closing = _TAG_END.search(text, position)
            assert closing
            content = text[position : closing.start()].strip()
            if content and closing["again"] is None:  # or the text only spoke of the tag
                found.append(_Marked(kind="tag", start=opening.start(), end=closing.end(), content=content))
            position = closing.end()
        else:
            line = text[position : position + prose.LONGEST_ANSWER].partition("\n")[0].rstrip()
            end = position + len(line)
            # Chat models use #### for headings too.
            is_last = end == text_end and not _OPENING.search(line) and (not found or found[-1].kind == "line")
            if is_last or _PLAIN_NUMBER.fullmatch(line):
                found.append(_Marked(kind="line", start=opening.start(), end=end, content=line))
    return found


def _box(text: str, start: int) -> tuple[str | None, int]:
    """What it holds, and where it ends."""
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


def _last_list(marked: list[_Marked], text: str) -> list[_Marked]:
    first = len(marked) - 1
    while first:
        before, after = marked[first - 1 : first + 1]
        if not _joins(text[before.end : after.start], are_alike=before.kind == after.kind):
            break
        first -= 1
    return marked[first:]


def _joins(gap: str, *, are_alike: bool) -> bool:
    """Whether the text between two answers lists both. If not, the second replaces the first."""
    if len(gap) > _LONGEST_GAP or _CORRECTION.search(gap):
        return False
    if _HEDGE.search(gap):
        return True
    if not are_alike or _CONCLUSION.search(gap):
        return False
    return bool(_JOINED_IN_A_SENTENCE.fullmatch(gap)) or not _WORD.search(gap)


def _content(marked: _Marked, text: str, *, is_option: bool) -> str:
    if marked.content is None:
        return ""
    if marked.kind == "tag":
        return final_answer(marked.content, is_option=is_option)
    if marked.kind == "line":
        return prose.answer_in(marked.content, is_option=is_option)
    word = _WORD_AFTER.match(text, marked.end)
    return f"{marked.content} {word[1]}" if word else marked.content

"""Reads the values in a tool call, as JSON, Python or Gemma writes them.

Each reader takes a text and a position, and gives a value and the position after it. It raises `ValueError` or
`RecursionError` if there is none. `ast` would not do: templates mix JSON's words and escapes into Python's syntax.
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
Reader = Callable[[str, int], tuple[T, int]]
GEMMA_QUOTE = '<|"|>'

_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_SCALAR = re.compile(rf"-?(?:0|[1-9][0-9]*+)(?P<real>(?:\.[0-9]++)?(?:[eE][+-]?[0-9]++)?)|{'|'.join(_CONSTANTS)}")
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)\.0+")
_SPACE = re.compile(r"\s*")
_STRING = re.compile(r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\"""", re.DOTALL)
_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00[01][0-9a-fA-F]{5}|[0-3]?[0-7]{1,2}|[\\'\"/abfnrtv\n])")
_NOT_AS_IN_PYTHON = {"\\/": "/"}
_GEMMA_STRING_END = re.compile(rf"{re.escape(GEMMA_QUOTE)}(?=\s*[,:}}\]])")
_GEMMA_STRING_START = re.compile(rf"[:,\[]\s*+{re.escape(GEMMA_QUOTE)}")
_GEMMA_KEY = re.compile(
    rf"(?:(?!{re.escape(GEMMA_QUOTE)})[^,{{}}])*?(?=:\s*+(?:{re.escape(GEMMA_QUOTE)}|[\[{{\"]|(?:{_SCALAR.pattern})\s*+[,}}]))"
)


def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The pairs as a dict. A repeated key is an error, since either value may be the one that was meant."""
    listed = list(pairs)
    if len(found := dict(listed)) < len(listed):
        raise ValueError("a key is repeated")
    return found


def take(pattern: str | re.Pattern[str], text: str, at: int) -> re.Match[str]:
    """The pattern's match after any white space. Raises `ValueError` if there is none."""
    if match := re.compile(pattern).match(text, _after_space(text, at)):
        return match
    raise ValueError(f"{pattern} is expected at {at}")


def read_items(read: Reader[T], closing: str, text: str, at: int) -> tuple[list[T], int]:
    """Reads items with commas between them, up to and with the closing bracket."""
    items: list[T] = []
    while not text.startswith(closing, end := _after_space(text, at)):
        item, at = read(text, at)
        items.append(item)
        at = take(rf",|(?=\{closing})", text, at).end()
    return items, end + 1


def read_json(text: str, at: int) -> tuple[Any, int]:
    """Reads strict JSON."""
    return _JSON.raw_decode(text, _after_space(text, at))


def read_python(text: str, at: int) -> tuple[Any, int]:
    """Reads a literal of Python or JSON. A tuple becomes a list."""
    at = _after_space(text, at)
    if string := _STRING.match(text, at):
        unescaped = _ESCAPE.sub(_character_of, string[0][1:-1])
        return unescaped.encode("utf-16", "surrogatepass").decode("utf-16"), string.end()  # joins JSON's pairs
    if text.startswith("[", at):
        return read_items(read_python, "]", text, at + 1)
    if text.startswith("(", at):
        items, end = read_items(read_python, ")", text, at + 1)
        is_a_tuple = len(items) != 1 or text[at : end - 1].rstrip().endswith(",")
        return items if is_a_tuple else items[0], end
    if text.startswith("{", at):
        pairs, end = read_items(_read_python_pair, "}", text, at + 1)
        return unique(pairs), end
    return _read_scalar(text, at)


def read_unescaped_python(text: str, at: int) -> tuple[Any, int]:
    """Reads a literal under a template that escapes nothing in a string, where an escape has two meanings."""
    string = _STRING.match(text, _after_space(text, at))
    if string and _ESCAPE.search(string[0]):
        raise ValueError("a backslash may be an escape, or text")
    return read_python(text, at)


def read_gemma(text: str, at: int) -> tuple[Any, int]:
    """Reads Gemma's JSON, whose keys are bare and whose strings stand unescaped between two `GEMMA_QUOTE`s."""
    at = _after_space(text, at)
    if text.startswith(GEMMA_QUOTE, at):
        start = at + len(GEMMA_QUOTE)
        end = _GEMMA_STRING_END.search(text, start)
        if not end or _GEMMA_STRING_START.search(text, start, end.start()):
            raise ValueError("a string may not have been closed")
        return text[start : end.start()], end.end()
    if text.startswith("[", at):
        return read_items(read_gemma, "]", text, at + 1)
    if text.startswith("{", at):
        pairs, at = read_items(_read_gemma_pair, "}", text, at + 1)
        if any(is_padded for _, _, is_padded in pairs):
            raise ValueError("white space may be part of a key, or not")
        return unique((key, value) for key, value, _ in pairs), at
    return read_json(text, at) if text.startswith('"', at) else _read_scalar(text, at)


def read_gemma_arguments(text: str, at: int) -> tuple[dict[str, Any], int]:
    """Reads the outermost object. Its keys name parameters, so white space around them means nothing."""
    pairs, end = read_items(_read_gemma_pair, "}", text, take(r"\{", text, at).end())
    return unique((key, value) for key, value, _ in pairs), end


def _read_python_pair(text: str, at: int) -> tuple[tuple[str, Any], int]:
    key, at = read_python(text, at)
    if isinstance(key, list | dict):
        raise ValueError("a key is a list or a dict")
    value, at = read_python(text, take(":", text, at).end())
    return (key if isinstance(key, str) else json.dumps(key), value), at


def _read_gemma_pair(text: str, at: int) -> tuple[tuple[str, Any, bool], int]:
    """Reads a key, its value, and whether the key was bare with white space around it."""
    is_padded = False
    if text.startswith((GEMMA_QUOTE, '"'), _after_space(text, at)):
        key, at = read_gemma(text, at)
    elif bare := _GEMMA_KEY.match(text, at):
        key = bare[0].strip()
        is_padded = key != bare[0]
        at = bare.end()
    else:
        raise ValueError(f"a key is expected at {at}")
    value, at = read_gemma(text, take(":", text, at).end())
    return (key, value, is_padded), at


def _read_scalar(text: str, at: int) -> tuple[Any, int]:
    match = take(_SCALAR, text, at)
    if match[0] in _CONSTANTS:
        return _CONSTANTS[match[0]], match.end()
    return _real(match[0]) if match["real"] else int(match[0]), match.end()


def _real(digits: str) -> float | int:
    """The number as a float, unless it is a whole number that a float would round."""
    whole = _WHOLE_NUMBER.fullmatch(digits)
    return int(whole[1]) if whole and int(whole[1]) != float(digits) else float(digits)


def _character_of(escape: re.Match[str]) -> str:
    return _NOT_AS_IN_PYTHON.get(escape[0]) or escape[0].encode().decode("unicode_escape")


def _after_space(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    assert match
    return match.end()


_JSON = json.JSONDecoder(object_pairs_hook=unique, parse_float=_real)

"""Reads a tool call's arguments as JSON, Python or Gemma writes them, and gives them the types in the tool's schema.

Each reader takes a text and a position, and returns a value and the position after it. It raises `ValueError` or
`RecursionError` if there is none. `ast` would not do: templates mix JSON's words and escapes into Python's syntax.
"""

import decimal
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
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
# Sets such as BFCL and xLAM name types as Python does, and Gemini's schemas in capitals.
_OTHER_NAMES = {kind.__name__: name for kind, name in _TYPE_NAMES.items()} | {"tuple": "array"}
_ANY_TYPE = frozenset(_TYPE_NAMES.values())
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_LOOSE_NUMBER = re.compile(r"\+?(-?)(?=\.?[0-9])0*+([0-9]*+)(\.[0-9]*+)?")
Schema = dict[str, Any]


def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a dict from pairs. A repeated key raises `ValueError`, since either value may be the one meant."""
    listed = list(pairs)
    if len(found := dict(listed)) < len(listed):
        raise ValueError("a key is repeated")
    return found


def take(pattern: str | re.Pattern[str], text: str, at: int) -> re.Match[str]:
    """Matches the pattern at a position, after any white space. Raises `ValueError` if it does not match."""
    if match := re.compile(pattern).match(text, _after_space(text, at)):
        return match
    raise ValueError(f"{pattern} is expected at {at}")


def read_items(read: Reader[T], closing: str, text: str, at: int) -> tuple[list[T], int]:
    """Reads items that are separated by commas, up to and including the closing bracket."""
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
    """Reads a Python literal for a template that escapes nothing. A backslash escape is refused as ambiguous."""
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
    """Reads the arguments of a Gemma call. Their keys name parameters, so white space around a key is ignored."""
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
    """Parses a number as a float, unless it is a whole number that a float would round."""
    whole = _WHOLE_NUMBER.fullmatch(digits)
    return int(whole[1]) if whole and int(whole[1]) != float(digits) else float(digits)


def _character_of(escape: re.Match[str]) -> str:
    return _NOT_AS_IN_PYTHON.get(escape[0]) or escape[0].encode().decode("unicode_escape")


def _after_space(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    assert match
    return match.end()


_JSON = json.JSONDecoder(object_pairs_hook=unique, parse_float=_real)


class BareText(str):
    """An argument whose type is unknown, because its format writes the text "3" and the number 3 alike."""


class Parameters:
    """One tool's parameters, from their JSON schema. The schema may be malformed, since an agent sends it."""

    def __init__(self, schema: Schema) -> None:
        self._root = schema
        self._schemas: dict[str, list[object]] = {}  # by name
        self._of_other_keys: list[object] = []
        for each in self._alternatives([schema]):
            if isinstance(properties := each.get("properties"), dict):
                for name, described in properties.items():
                    self._schemas.setdefault(name, []).append(described)
            if others := each.get("additionalProperties"):
                self._of_other_keys.append(others)

    def has(self, name: str) -> bool:
        """Whether the tool takes this argument. One that lists no parameters may take any."""
        return name in self._schemas or bool(self._of_other_keys) or not self._schemas

    def typed(self, name: str, value: object) -> object:
        """Converts an argument to its parameter's type. Text that does not fit stays text, for the tool to refuse."""
        if not isinstance(value, str):
            return value
        alternatives = self._alternatives(self._schemas.get(name, self._of_other_keys))
        types = _types_of(alternatives)
        is_a_choice = any(value in _choices_of(each) for each in alternatives)
        if is_a_choice or ("string" in types and (len(types) == 1 or not isinstance(value, BareText))):
            return str(value)
        try:
            return _as_a_template_writes(value, types) if "string" in types else _converted(value.strip(), types)
        except (ValueError, RecursionError):
            return str(value)

    def _alternatives(self, schemas: list[object]) -> list[Schema]:
        """Returns these schemas, and all that they refer to or are combined from."""
        found: dict[int, Schema] = {}
        waiting = list(schemas)
        while waiting:
            schema = waiting.pop()
            if isinstance(schema, dict) and id(schema) not in found:
                found[id(schema)] = schema
                waiting += [each for key in ("anyOf", "oneOf", "allOf") for each in _listed(schema.get(key))]
                if isinstance(reference := schema.get("$ref"), str):
                    waiting.append(self._referred_to(reference))
        return list(found.values())

    def _referred_to(self, reference: str) -> object:
        found: object = self._root
        for key in reference.split("/")[1:]:
            found = found.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        return found


def literal_in(text: str) -> object:
    """Parses a text that is one literal of JSON or Python. Raises `ValueError` or `RecursionError`."""
    value, end = read_python(text, 0)
    if text[end:].strip():
        raise ValueError("text follows the value")
    return value


def _types_of(alternatives: list[Schema]) -> frozenset[str]:
    """Returns the JSON types that the schemas allow. If they name none, a text default means text, and else any."""
    types: set[str] = set()
    for schema in alternatives:
        named = [_type_named(each) for each in _listed(schema.get("type")) if isinstance(each, str)]
        types.update(named or [_TYPE_NAMES.get(type(each), "string") for each in _choices_of(schema)])
        if not named:
            types.update(kind for key, kind in (("properties", "object"), ("items", "array")) if key in schema)
    if types and any(schema.get("nullable") for schema in alternatives):
        types.add("null")
    if types <= {"null"} or not types <= _ANY_TYPE:
        has_a_text_default = any(isinstance(schema.get("default"), str) for schema in alternatives)
        return frozenset(["string"]) if has_a_text_default else _ANY_TYPE
    return frozenset(types | {"integer"} if "number" in types else types)


def _type_named(name: str) -> str:
    """Returns JSON's name for a type such as `STRING`, `List[int]` or `str, optional`."""
    first = re.split(r"\[|, optional|, default", name.lower())[0]
    return _OTHER_NAMES.get(first, first)


def _choices_of(schema: Schema) -> list[object]:
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum"))


def _listed(value: object) -> list[object]:
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def _as_a_template_writes(text: str, types: frozenset[str]) -> object:
    """Parses text as a non-string value, only if a template would write that value just so: `007` stays text."""
    value = literal_in(text)
    spellings = (json.dumps(value, ensure_ascii=False, allow_nan=False), json.dumps(value), repr(value))
    is_exact = text == text.strip() and text.replace(" ", "") in (each.replace(" ", "") for each in spellings)
    if isinstance(value, str) or _TYPE_NAMES[type(value)] not in types or not is_exact:
        raise ValueError("it is text")
    return value


def _converted(text: str, types: frozenset[str]) -> object:
    """Converts text to one of these types, none of which is a string. Raises `ValueError` if it fits none."""
    if "boolean" in types and text.lower() in _BOOLEANS and not (text.isdecimal() and "integer" in types):
        return _BOOLEANS[text.lower()]
    if number := _LOOSE_NUMBER.fullmatch(text):  # such as +5, 007, .5 or 5.
        sign, whole, fraction = number.groups()
        text = f"{sign}{whole or 0}{fraction or ''}".removesuffix(".")
    value = literal_in(text)
    if isinstance(value, float) and value.is_integer() and "number" not in types and "integer" in types:
        return int(decimal.Decimal(repr(value)))  # the float 1e23 is not 10**23
    if isinstance(value, str) or (value is not None and _TYPE_NAMES[type(value)] not in types):
        raise ValueError("it is of another type")
    return value

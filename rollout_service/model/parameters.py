"""Gives a call's arguments the types that its tool's schema asks for."""

import decimal
import json
import re
from typing import Any

from rollout_service.model.literals import read_python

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


class BareText(str):
    """A value in a format that writes the text "3" and the number 3 alike."""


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
        """The value that was meant. Text that cannot be of the parameter's type stays text, for the tool to refuse."""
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
        """These schemas, and all that they refer to or are combined from."""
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
    """The value of a text that is one literal of JSON or Python. Raises `ValueError` or `RecursionError`."""
    value, end = read_python(text, 0)
    if text[end:].strip():
        raise ValueError("text follows the value")
    return value


def _types_of(alternatives: list[Schema]) -> frozenset[str]:
    """The types that the schemas allow. Where they name none, a default tells, and else any type is allowed."""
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
    """JSON's name for a type such as `STRING`, `List[int]` or `str, optional`."""
    first = re.split(r"\[|, optional|, default", name.lower())[0]
    return _OTHER_NAMES.get(first, first)


def _choices_of(schema: Schema) -> list[object]:
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum"))


def _listed(value: object) -> list[object]:
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def _as_a_template_writes(text: str, types: frozenset[str]) -> object:
    """The value of another type that a template would write as just this text. So `007` and `1.10` stay text."""
    value = literal_in(text)
    spellings = (json.dumps(value, ensure_ascii=False, allow_nan=False), json.dumps(value), repr(value))
    is_exact = text == text.strip() and text.replace(" ", "") in (each.replace(" ", "") for each in spellings)
    if isinstance(value, str) or _TYPE_NAMES[type(value)] not in types or not is_exact:
        raise ValueError("it is text")
    return value


def _converted(text: str, types: frozenset[str]) -> object:
    """The text as a value of one of these types, none of which is text."""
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

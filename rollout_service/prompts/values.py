"""The values of a record, whichever format it came from."""

import ast
import contextlib
import decimal
import json
import math
import re
from typing import Any

from rollout_service.errors import shorten

_PRINTED_LIST = re.compile(r"\[(?:'(?:[^'\\]|\\[\\'n])*+'(?:, ?|(?=\])))+\]")  # as in ['1', '2']
_UNESCAPED_LATEX = re.compile(r"(?<!\\)\\(?![nu])[A-Za-z]{2}")  # JSON would read \frac as a form feed and "rac"


class BadRow(Exception):
    """The error for a record that cannot be made into a row. The message says why, and the caller adds where."""


class BlankRow(BadRow):
    """The error for a row with no usable content. Real sets have a few, so it is skipped and not refused."""


class Binary(bytes):
    """A value of a binary column that is not text, such as an image. In metadata it becomes base64."""


class Unpadded(dict[str, object]):
    """An Arrow struct without its nulls, which are the fields that only other rows have."""

    def __init__(self, fields: dict[str, object]) -> None:
        super().__init__((name, value) for name, value in fields.items() if value is not None)
        self.padded = fields  # for looking a field up: a row that lacks it is blank, and not a mistake in the config


def text_or_binary(value: Any, encoding: str = "utf-8") -> object:
    """Decodes bytes that are text, and marks others as `Binary`. Any other value, such as a UUID, is unchanged."""
    try:
        return value.decode(encoding) if isinstance(value, bytes) else value
    except UnicodeError:
        return Binary(value)


def as_text(value: object) -> object:
    """Turns a number into the text that a CSV file would have given. Other values are unchanged."""
    if isinstance(value, str):
        return value
    if isinstance(value, Binary):
        raise BadRow(f"holds bytes that are not text, {shorten(repr(value), 40)}. Check `encoding`")
    if isinstance(value, float):
        if not math.isfinite(value):
            return None
        return format(decimal.Decimal(repr(value)).normalize(), "f")  # no exponent, and no trailing ".0"
    if isinstance(value, int | decimal.Decimal) and not isinstance(value, bool):
        return str(value)
    return value


def accepted_answers(answer: object) -> list[str]:
    """Returns the texts that a row's answer accepts. A list's blank members are padding, and are left out."""
    members = _list_in(answer.strip()) if isinstance(answer, str) else answer
    if not isinstance(members, list | tuple):
        return [str(answer).strip()]
    return [text for each in members if each is not None and (text := str(each).strip())]


def _list_in(text: str) -> list[object] | None:
    """Returns the list that a table has stored as text, in JSON or as Python prints it, or None.

    Only quoted members tell such a list from an interval, a vector or a matrix.
    """
    if not (text.startswith("[") and text.endswith("]")):
        return None
    members: list[object] = []
    with contextlib.suppress(ValueError, SyntaxError, RecursionError):
        if _PRINTED_LIST.fullmatch(text):
            members = ast.literal_eval(text)
        else:
            escaped = text.replace("\\", "\\\\") if _UNESCAPED_LATEX.search(text) else text
            members = json.loads(escaped, parse_float=decimal.Decimal)
    is_flat = not any(isinstance(each, list | dict) for each in members)
    return members if is_flat and any(isinstance(each, str) for each in members) else None

"""The three ways in which models write a call: with JSON, as Python, or with a pair of tags around each value.

A call is read from left to right, so a tag inside a value does not end it. A syntax's `read` raises `ValueError`,
`LookupError`, `TypeError` or `RecursionError` for a broken call. No pattern may scan the same text more than a few
times, since the policy writes that text.
"""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from rollout_service.model import literals
from rollout_service.model.literals import Reader, take
from rollout_service.model.parameters import BareText, literal_in

_FUNCTION = re.compile(r"([^\s()\[\]<>,='\"]++)\s*\(")
_KEYWORD = re.compile(r"([^\s()\[\],='\"][^\n(),='\"]*+)=")


class WrittenCall(NamedTuple):
    """A call as it was read, before its tool's schema has given the arguments their types."""

    name: str
    arguments: dict[str, Any]


class Syntax(Protocol):
    @property
    def opening(self) -> str:
        """The pattern that begins a call. Its group `name`, if any, is the tool's."""

    def read(self, opening: re.Match[str]) -> tuple[list[WrittenCall], int]:
        """The calls that begin with this match, and the position after them."""

    def is_doubtful(self, call: WrittenCall, takes: Callable[[str], bool]) -> bool:
        """Whether the text may as well be a broken call. `takes` tells whether the tool has a parameter."""


@dataclass(frozen=True, kw_only=True)
class JsonSyntax:
    """A call with one object: its arguments, or else its `name` and the arguments under `arguments_key`."""

    opening: str
    closing: str  # the end of the turn closes a call too
    arguments_key: str | None = None
    read_object: Reader[Any] = literals.read_json

    def read(self, opening: re.Match[str]) -> tuple[list[WrittenCall], int]:
        found, at = self.read_object(opening.string, opening.end())
        if self.arguments_key and set(found) - {"name", self.arguments_key, "id", "type"}:
            raise ValueError("an argument stands outside the arguments")
        name, arguments = (found["name"], found[self.arguments_key]) if self.arguments_key else (opening["name"], found)
        return [WrittenCall(name, arguments)], take(rf"{self.closing}|\Z", opening.string, at).end()

    def is_doubtful(self, call: WrittenCall, takes: Callable[[str], bool]) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class PythonSyntax:
    """Calls with keyword arguments, with a comma or a line break between two."""

    opening: str
    closing: str
    read_value: Reader[Any] = literals.read_python

    def read(self, opening: re.Match[str]) -> tuple[list[WrittenCall], int]:
        text = opening.string
        calls = []
        at = opening.end()
        while True:
            function = take(_FUNCTION, text, at)
            pairs, at = literals.read_items(self._read_argument, ")", text, function.end())
            calls.append(WrittenCall(function[1], literals.unique(pairs)))
            after = take(rf"(?P<end>{self.closing})|,?", text, at)
            at = after.end()
            if after["end"] is not None:
                return calls, at

    def is_doubtful(self, call: WrittenCall, takes: Callable[[str], bool]) -> bool:
        return False

    def _read_argument(self, text: str, at: int) -> tuple[tuple[str, Any], int]:
        keyword = take(_KEYWORD, text, at)
        value, at = self.read_value(text, keyword.end())
        return (keyword[1].strip(), value), at


@dataclass(frozen=True, kw_only=True)
class TagSyntax:
    """A call whose values stand unescaped between two tags.

    A value ends at the first `after_value` that the next argument or the call's end follows. With `nests`, one that
    closes a `before_value` inside the value does not count, so a value may hold a whole call.
    """

    opening: str
    before_value: str  # with the group `key`, and for DeepSeek `string`, which says whether the value is one
    after_value: str
    closing: str
    nests: bool = False

    def read(self, opening: re.Match[str]) -> tuple[list[WrittenCall], int]:
        text = opening.string
        pairs = []
        tag = take(self._argument_or_end, text, opening.end())
        while tag["key"] is not None:
            end, following = self._end_of_value(text, tag.end())
            if self._leaves_a_call_open(value := text[tag.end() : end]):
                raise ValueError("a value holds the start of a call")
            pairs.append((tag["key"], _value_of(value, tag.groupdict().get("string"))))
            tag = following
        return [WrittenCall(opening["name"], literals.unique(pairs))], tag.end()

    def is_doubtful(self, call: WrittenCall, takes: Callable[[str], bool]) -> bool:
        """Whether a value may have swallowed an argument, or lost its end to an unknown one."""
        texts = [value for value in call.arguments.values() if isinstance(value, str)]
        keys = {tag["key"] for text in texts for tag in re.finditer(self.before_value, text)}
        return bool(keys) and (any(map(takes, keys - call.arguments.keys())) or not all(map(takes, call.arguments)))

    def _end_of_value(self, text: str, start: int) -> tuple[int, re.Match[str]]:
        """Where the value ends, and the tag that follows it."""
        depth = 0
        for tag in self._value_tags.finditer(text, start):
            if tag["after"] is None:
                depth += 1
            elif depth and self.nests:
                depth -= 1
            else:
                with contextlib.suppress(ValueError):
                    following = take(self._argument_or_end, text, tag.end())
                    if following["key"] is not None or self._is_the_last_end(text, following.end()):
                        return tag.start(), following
        raise ValueError("a value is not closed")

    def _is_the_last_end(self, text: str, at: int) -> bool:
        """Whether no value is closed between here and the next call. If one is, this end was part of that value."""
        tag = self._value_end_or_call.search(text, at)
        return not tag or tag["after"] is None

    def _leaves_a_call_open(self, value: str) -> bool:
        """Whether a call begins in the value and does not end there. Then the model may have begun anew."""
        depth = 0
        for tag in self._call_tags.finditer(value):
            depth = depth + 1 if tag["end"] is None else max(depth - 1, 0)
        return depth > 0

    @cached_property
    def _argument_or_end(self) -> re.Pattern[str]:
        return re.compile(f"{self.before_value}|{self.closing}")

    @cached_property
    def _value_tags(self) -> re.Pattern[str]:
        return re.compile(f"(?P<after>{self.after_value})|(?={self.before_value})")

    @cached_property
    def _value_end_or_call(self) -> re.Pattern[str]:
        return re.compile(rf"(?P<after>{self.after_value})|{self.opening}\s*+(?:{self._argument_or_end.pattern})")

    @cached_property
    def _call_tags(self) -> re.Pattern[str]:
        return re.compile(rf"(?P<end>{self.closing})|{self.opening}(?=\s*+{self.before_value})")


def _value_of(text: str, is_a_string: str | None) -> object:
    if is_a_string == "true":
        return text
    if is_a_string == "false":
        with contextlib.suppress(ValueError):
            return literal_in(text)
    return BareText(text)

"""Parses a turn's text into reasoning, content and tool calls. A call that cannot be read stays in the content."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollout_service.errors import ConfigError
from rollout_service.model.arguments import BareText, Parameters
from rollout_service.model.formats import FORMATS, Syntax, TagSyntax, WrittenCall
from rollout_service.model.messages import MAX_ARGUMENTS_DEPTH, Tool, is_deeper_than
from rollout_service.model.template import EXAMPLE_ARGUMENTS, EXAMPLE_TOOL, ChatTemplate

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # as models' own response templates name it
_UNREADABLE = (ValueError, LookupError, TypeError, RecursionError)
_OPENED_REASONING = re.compile(r"(?:<think>|\[THINK\]|<\|channel>thought)\s*\Z")
_Tools = Callable[[str], Parameters]  # by a tool's name. It raises `KeyError` if the turn may not call that one


class ParsedCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass(slots=True, kw_only=True)
class Parsed:
    content: str
    reasoning: str = ""
    calls: list[ParsedCall] = field(default_factory=list)
    call_numbers: list[str] = field(default_factory=list)  # one for each call, if the model numbers them as Kimi does
    malformed: bool = False  # whether the content holds what was meant as a call
    stop: str = ""  # the stop string that ended the turn, which is not in the content


@dataclass(slots=True, kw_only=True)
class _RawTurn:
    """A turn as one syntax reads it, before its calls are checked against the tools."""

    content: str = ""
    reasoning: str = ""
    calls: list[WrittenCall] = field(default_factory=list)
    call_numbers: list[str] = field(default_factory=list)


class Parser:
    """Parses turns in one of `FORMATS`, or by a response template. `reads_calls` is false if the format is unknown."""

    def __init__(self, name: str, spec: dict[str, Any] | None = None, *, reads_calls: bool = True) -> None:
        self.name = name
        self.reads_calls = reads_calls
        self._reader = _ResponseTemplateReader(spec) if spec else _FormatReader(name)

    def parse(self, text: str, *, prompt_end: str, tools: list[Tool] | None, find_calls: bool = True) -> Parsed:
        """Parses one turn. If any call is malformed, or names a tool outside `tools`, all of its calls stay text."""
        if find_calls:
            schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools or ()}
            known = functools.cache(lambda name: Parameters(schemas[name] if schemas else {}))  # with none, any tool
            with contextlib.suppress(*_UNREADABLE):
                read = self._reader.with_calls(text, prompt_end, known)
                calls = [_checked(call, known) for call in read.calls]
                reasoning = read.reasoning.strip()
                return Parsed(content=read.content, reasoning=reasoning, calls=calls, call_numbers=read.call_numbers)
        read = self._reader.without_calls(text, prompt_end)
        content = (read.content or text) if find_calls else read.content
        return Parsed(content=content, reasoning=read.reasoning.strip(), malformed=find_calls)


class _FormatReader:
    """Parses turns in one of `FORMATS`. `with_calls` raises one of `_UNREADABLE` if a call is malformed."""

    def __init__(self, name: str) -> None:
        self._format = FORMATS[name]

    def with_calls(self, text: str, prompt_end: str, tools: _Tools) -> _RawTurn:
        readings: list[tuple[Syntax, _RawTurn]] = []
        for syntax in self._format.syntaxes:
            with contextlib.suppress(*_UNREADABLE):
                read = self._read(text, prompt_end, syntax)
                all_reasoning = not read.calls and not read.content.strip()  # a call may be in unclosed reasoning
                has_a_rest = re.search(self._format.marker, read.reasoning if all_reasoning else read.content)
                if not has_a_rest and all(tools(call.name) for call in read.calls):
                    readings.append((syntax, read))
        readings = [each for each in readings if _has_only_known_keys(each[1], tools)] or readings
        if not readings or any(read.calls != readings[0][1].calls for _, read in readings):
            raise ValueError("the turn has no reading, or several")
        tagged = [(syntax, call) for syntax, read in readings if isinstance(syntax, TagSyntax) for call in read.calls]
        if any(syntax.is_doubtful(call, tools(call.name).has) for syntax, call in tagged):
            raise ValueError("a call may be broken")
        return readings[0][1]

    def without_calls(self, text: str, prompt_end: str) -> _RawTurn:
        return self._read(text, prompt_end, None)

    def _read(self, text: str, prompt_end: str, syntax: Syntax | None) -> _RawTurn:
        """Splits a turn by one syntax. `prompt_end` matters only if it has already opened the reasoning."""
        opening, closing = self._format.reasoning
        if (opened := _OPENED_REASONING.search(prompt_end)) and re.match(opening, opened[0] + text):
            text = opened[0] + text
        next_part = re.compile(f"(?P<reasoning>{opening})" + (f"|{syntax.opening}" if syntax else ""))
        read = _RawTurn()
        contents = []
        thoughts = []
        at = 0
        while part := next_part.search(text, at):
            contents.append(text[at : part.start()])
            if syntax and part["reasoning"] is None:
                calls, at = syntax.read(part)
                read.calls += calls
                read.call_numbers += filter(None, [part.groupdict().get("number")])
            else:
                end = text.find(closing, part.end())
                thoughts.append(text[part.end() : end if end >= 0 else None])
                at = end + len(closing) if end >= 0 else len(text)
        read.content = re.sub(self._format.framing, "", "".join([*contents, text[at:]]))
        read.reasoning = "".join(thoughts)
        return read


class _ResponseTemplateReader:
    """Reads a format that a response template describes, with transformers' parser."""

    def __init__(self, spec: dict[str, Any]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self._with_calls = load_response_template(spec)
        others = {key: value for key, value in spec["fields"].items() if key != "tool_calls"}
        self._without_calls = load_response_template(spec | {"fields": others or {"content": {}}})
        calls = spec["fields"].get("tool_calls", {})
        marks_strings = "value_parser_by" in calls.get("content_args", {})
        self._has_bare_values = calls.get("content") in ("xml-inline", "kv-lines") and not marks_strings

    def with_calls(self, text: str, prompt_end: str, tools: _Tools) -> _RawTurn:
        return self._read(text, prompt_end, self._with_calls)

    def without_calls(self, text: str, prompt_end: str) -> _RawTurn:
        try:
            return self._read(text, prompt_end, self._without_calls)
        except _UNREADABLE:
            return _RawTurn(content=text)

    def _read(self, text: str, prompt_end: str, template: Any) -> _RawTurn:
        """Parses a turn with transformers, which is not given the tools, since it would round large numbers."""
        from transformers.utils.chat_parsing import parse_response

        message = parse_response(text, template, prefix=prompt_end)
        calls: list[WrittenCall] = []
        for found in message.get("tool_calls", ()):
            calls += map(self._written, found if isinstance(found, list) else [found])
        reasoning = next((message[key] for key in _REASONING_KEYS if key in message), "")
        return _RawTurn(content=message.get("content", ""), reasoning=reasoning, calls=calls)

    def _written(self, call: Mapping[str, Any]) -> WrittenCall:
        arguments = call["function"]["arguments"]
        if self._has_bare_values and isinstance(arguments, dict):
            arguments = {key: BareText(each) if isinstance(each, str) else each for key, each in arguments.items()}
        return WrittenCall(call["function"]["name"], arguments)


def _has_only_known_keys(read: _RawTurn, tools: _Tools) -> bool:
    return all(tools(call.name).has(key) for call in read.calls for key in call.arguments)


def _checked(call: WrittenCall, tools: _Tools) -> ParsedCall:
    if not isinstance(call.name, str) or not isinstance(call.arguments, dict):
        raise TypeError("not a call")
    parameters = tools(call.name)
    arguments = {key: parameters.typed(key, value) for key, value in call.arguments.items()}
    if is_deeper_than(arguments, MAX_ARGUMENTS_DEPTH):
        raise ValueError("nested too deeply")
    checked = ParsedCall(call.name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    "".join(checked).encode()  # an escape may have made half of a surrogate pair
    return checked


def configured_parser(setting: str | dict[str, Any]) -> Parser:
    """Returns the parser for the config's `parser`: a format's name or a response template. Raises `ConfigError`."""
    if isinstance(setting, dict):
        try:
            return Parser("the config's", setting)
        except _UNREADABLE as error:
            raise ConfigError(f"parser: {error}.") from None
    if setting not in FORMATS:
        raise ConfigError(f"parser: there is no {setting!r}, only {', '.join(FORMATS)}.")
    return Parser(setting)


def parser_for(template: ChatTemplate, setting: str | dict[str, Any] | None) -> Parser:
    """Returns the configured parser, or else the first that can read an example call in the template's own writing."""
    if setting:
        return configured_parser(setting)
    example = template.example_call()
    for name, form in FORMATS.items():
        if example and re.search(form.marker, example):
            calls = Parser(name).parse(example, prompt_end="", tools=[EXAMPLE_TOOL]).calls
            if [json.loads(call.arguments) for call in calls] == [EXAMPLE_ARGUMENTS]:
                return Parser("lfm2_unescaped" if name == "lfm2" and not template.escapes_strings else name)
    if spec := getattr(template.tokenizer, "response_template", None):
        return Parser("the tokenizer's", spec)
    if example:
        return Parser("hermes", reads_calls=False)
    # The template leaves calls in the content, so only the vocabulary can tell.
    vocabulary = "\n".join(template.added_tokens.values())
    return Parser(next((name for name, form in FORMATS.items() if re.search(form.marker, vocabulary)), "hermes"))

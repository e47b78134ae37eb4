"""A turn's text as reasoning, content and tool calls. What cannot be read as a call stays in the content."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollout_service.errors import ConfigError
from rollout_service.model.formats import FORMATS, Format, response_template
from rollout_service.model.json_text import MAX_ARGUMENTS_DEPTH, is_deeper_than
from rollout_service.model.template import EXAMPLE_ARGUMENTS, EXAMPLE_TOOL, ChatTemplate
from rollout_service.model.tools import Tool, with_references_resolved

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # as models' own response templates name it
_UNREADABLE = (ValueError, LookupError, TypeError, RecursionError)
_ANY_CALL = Format(marker="(?!)", calls={})  # for a response template that is not ours


class ParsedCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass(slots=True, kw_only=True)
class Parsed:
    content: str
    reasoning: str = ""
    calls: list[ParsedCall] = field(default_factory=list)
    malformed: bool = False  # whether the content holds what was meant as a call
    stop: str = ""  # the stop string that ended the turn, which is not in the content


class Parser:
    """Reads one family's format. `reads_calls` is false if the model's is not known."""

    def __init__(self, name: str, spec: dict[str, Any] | None = None, *, reads_calls: bool = True) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.name = name
        self.reads_calls = reads_calls
        self._format = _ANY_CALL if spec else FORMATS[name]
        spec = spec or response_template(self._format)
        self._with_calls = load_response_template(spec)
        others = {key: value for key, value in spec["fields"].items() if key != "tool_calls"}
        self._without_calls = load_response_template(spec | {"fields": others or {"content": {}}})

    def parse(self, text: str, *, prompt_end: str, tools: list[Tool] | None, find_calls: bool = True) -> Parsed:
        """If there are `tools`, a call of any other is malformed. With one malformed call, all stay text."""
        if not find_calls:
            return self._as_text(text, prompt_end)
        try:
            parsed = self._read(self._format.rewrite(text), self._with_calls, prompt_end=prompt_end, tools=tools)
            if self._is_sound(parsed, tools):
                return parsed
        except _UNREADABLE:
            pass
        parsed = self._as_text(text, prompt_end)
        return Parsed(content=parsed.content or text, reasoning=parsed.reasoning, malformed=True)

    def _is_sound(self, parsed: Parsed, tools: list[Tool] | None) -> bool:
        names = {tool["function"]["name"] for tool in tools or ()}
        if names and any(call.name not in names for call in parsed.calls):
            return False
        all_reasoning = not parsed.calls and not parsed.content.strip()  # it may have forgotten to close that
        return not re.search(self._format.marker, parsed.reasoning if all_reasoning else parsed.content)

    def _as_text(self, text: str, prompt_end: str) -> Parsed:
        try:
            return self._read(text, self._without_calls, prompt_end=prompt_end, tools=None)
        except _UNREADABLE:
            return Parsed(content=text)

    def _read(self, text: str, template: object, *, prompt_end: str, tools: list[Tool] | None) -> Parsed:
        from transformers.utils.chat_parsing import parse_response

        message = parse_response(
            text, template, prefix=prompt_end, tools=tools and list(map(with_references_resolved, tools))
        )
        calls: list[ParsedCall] = []
        for found in message.get("tool_calls", ()):
            calls += map(_checked, found if isinstance(found, list) else [found])
        return Parsed(
            content=re.sub(self._format.framing, "", message.get("content", "")),
            reasoning=next((message[key] for key in _REASONING_KEYS if key in message), "").strip(),
            calls=calls,
        )


def _checked(call: dict[str, Any]) -> ParsedCall:
    function = call["function"]
    if not isinstance(function["name"], str) or not isinstance(function["arguments"], dict):
        raise TypeError("not a call")
    if is_deeper_than(function["arguments"], MAX_ARGUMENTS_DEPTH):
        raise ValueError("nested too deeply")
    checked = ParsedCall(function["name"], json.dumps(function["arguments"], ensure_ascii=False, allow_nan=False))
    "".join(checked).encode()  # an escape may have made half of a surrogate pair
    return checked


def configured_parser(setting: str | dict[str, Any]) -> Parser:
    """By a format's name, or from a response template. Raises `ConfigError`."""
    if isinstance(setting, dict):
        try:
            return Parser("the config's", setting)
        except _UNREADABLE as error:
            raise ConfigError(f"parser: {error}.") from None
    if setting not in FORMATS:
        raise ConfigError(f"parser: there is no {setting!r}, only {', '.join(FORMATS)}.")
    return Parser(setting)


def parser_for(template: ChatTemplate, setting: str | dict[str, Any] | None) -> Parser:
    """The one that the setting gives, or else the first that can read a call which the template has written."""
    if setting:
        return configured_parser(setting)
    example = template.example_call()
    for name, form in FORMATS.items():
        if example and re.search(form.marker, example):
            parser = Parser(name)
            calls = parser.parse(example, prompt_end="", tools=[EXAMPLE_TOOL]).calls
            if [json.loads(call.arguments) for call in calls] == [EXAMPLE_ARGUMENTS]:
                return parser
    if spec := getattr(template.tokenizer, "response_template", None):
        return Parser("the tokenizer's", spec)
    if example:
        return Parser("hermes", reads_calls=False)
    # The template leaves calls in the content, so only the vocabulary can tell.
    vocabulary = "\n".join(template.added_tokens.values())
    return Parser(next((name for name, form in FORMATS.items() if re.search(form.marker, vocabulary)), "hermes"))

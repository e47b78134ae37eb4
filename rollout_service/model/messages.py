"""Messages in the form of OpenAI's chat API, which chat templates read too: their tools, calls and image parts."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from rollout_service.errors import shorten
from rollout_service.records import Message

Tool = dict[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}
ToolCall = dict[str, Any]  # {"id", "type": "function", "function": {"name", "arguments"}}, with the arguments as JSON
Part = dict[str, Any]  # of a message whose content is a list of text and images
_IMAGE_TYPES = ("image", "image_url", "input_image")
_NUMBERED_ID = re.compile(r"(?:[0-9a-f]{9}_|functions\..+:)([0-9]+)")
MAX_ARGUMENTS_DEPTH = 100
_SURROGATE_ESCAPES = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)
_SURROGATE = re.compile("[\ud800-\udfff]")


def tool_of(schema: object) -> Tool:
    """Converts a tool's schema from OpenAI's chat or responses API, or Anthropic's. Raises `ValueError` for others."""
    function = schema.get("function") or schema if isinstance(schema, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name") or None, str):
        raise ValueError(f"{shorten(repr(schema), 60)} is not a function's schema")
    parameters = function.get("parameters") or function.get("input_schema") or {"type": "object", "properties": {}}
    if not isinstance(parameters, Mapping):
        raise ValueError(f"the parameters of {function['name']} are not a JSON schema")
    described = {"name": function["name"], "description": function.get("description") or "", "parameters": parameters}
    return {"type": "function", "function": described}


def tools_in(metadata: Mapping[str, Any]) -> list[Tool]:
    """Returns the tools in a row's field `tools`. Raises `ValueError` if the field holds something else."""
    value = next((value for key, value in metadata.items() if key.strip().casefold() == "tools"), None)
    if isinstance(value, str) and value.strip():  # as a table stores it
        try:
            value = json.loads(value)
        except ValueError:
            raise ValueError(f"{shorten(repr(value), 60)} is not JSON") from None
    if not value or isinstance(value, str):
        return []
    return [tool_of(_without_nulls(each)) for each in (value if isinstance(value, list) else [value])]


def tool_call(call_id: str, name: str, arguments: str) -> ToolCall:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def assistant_message(content: str, reasoning: str, calls: list[ToolCall]) -> Message:
    message: Message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return message


def with_parsed_arguments(call: ToolCall) -> ToolCall:
    """Returns the call with its arguments parsed, as most templates want. Arguments that are not JSON stay text."""
    try:
        arguments = json.loads(without_lone_surrogates(call["function"]["arguments"]))
        return call | {"function": call["function"] | {"arguments": arguments}}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return call


def with_results_named(messages: list[Message], calls: list[ToolCall]) -> list[Message]:
    """Gives each tool's result both the id and the name of its call. `calls` are those before the first message."""
    named = list(messages)
    for results in _results_by_turn(messages, calls):
        for position, _, call in results:
            named[position] = {"name": _name_of(call), **messages[position], "tool_call_id": call.get("id", "")}
    return named


def with_results_in_order(messages: list[Message], calls: list[ToolCall]) -> list[Message]:
    """Sorts tool results into the order of their calls, since most templates show no ids.

    `calls` are those made before the first message.
    """
    ordered = list(messages)
    for results in _results_by_turn(messages, calls):
        for slot, result in zip(results, sorted(results, key=lambda result: result.number), strict=True):
            ordered[slot.position] = messages[result.position]
    return ordered


def with_names_in_ids(messages: list[Message]) -> list[Message]:
    """Gives calls and their results the ids that Kimi writes, such as `functions.search:0`.

    The number is the one that the model wrote, if the id ends with that, or else the call's position in the messages.
    """
    positions = itertools.count()

    def renamed(call: ToolCall) -> ToolCall:
        position = next(positions)
        written = _NUMBERED_ID.fullmatch(str(call.get("id")))
        return call | {"id": f"functions.{_name_of(call)}:{written[1] if written else position}"}

    new = [
        message | {"tool_calls": list(map(renamed, message["tool_calls"]))} if message.get("tool_calls") else message
        for message in messages
    ]
    turns = [[], *(message.get("tool_calls") or [] for message in new if message["role"] == "assistant")]
    for calls, results in zip(turns, _results_by_turn(messages, []), strict=True):
        for result in results:
            new[result.position] = new[result.position] | {"tool_call_id": calls[result.number]["id"]}
    return new


class _Result(NamedTuple):
    position: int  # among the messages
    number: int  # of its call, among those of the turn
    call: ToolCall


def _results_by_turn(messages: list[Message], calls: list[ToolCall]) -> list[list[_Result]]:
    """Pairs each turn's tool results with its calls. A result that names no call answers the first that is left."""
    turns: list[list[_Result]] = [[]]
    unanswered = dict(enumerate(calls))
    for position, message in enumerate(messages):
        if message["role"] == "assistant":
            unanswered = dict(enumerate(message.get("tool_calls") or ()))
            turns.append([])
        elif message["role"] == "tool" and unanswered:
            number = next((number for number, call in unanswered.items() if _answers(message, call)), min(unanswered))
            turns[-1].append(_Result(position, number, unanswered.pop(number)))
    return turns


def _answers(result: Message, call: ToolCall) -> bool:
    if "tool_call_id" in result:
        return bool(result["tool_call_id"] == call.get("id"))
    return bool(result.get("name") == _name_of(call))


def _name_of(call: ToolCall) -> object:
    """Returns the name of a call's tool, whether it is under `function` or, as many templates allow, at the top."""
    return call.get("function", call).get("name")


def _without_nulls(value: Any) -> Any:
    """Drops null entries from a schema. Parquet gives every schema the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def without_lone_surrogates(text: str) -> str:
    """Replaces each lone surrogate in JSON text with U+FFFD. JavaScript leaves one where it cuts a string."""
    if "\\ud" in text or "\\uD" in text:
        text = _SURROGATE_ESCAPES.sub(lambda escape: "\ufffd" if escape[1] else escape[0], text)
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def is_deeper_than(value: object, limit: int) -> bool:
    """Whether lists and dicts are nested more than `limit` deep."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limit):
        if not level:
            break
        contents = (each.values() if isinstance(each, dict) else each for each in level)
        level = [inner for each in contents for inner in each if isinstance(inner, dict | list)]
    return bool(level)


def are_too_deep(arguments: str) -> bool:
    """Whether a call's arguments, as JSON text, are nested more than `MAX_ARGUMENTS_DEPTH` deep."""
    if arguments.count("[") + arguments.count("{") <= MAX_ARGUMENTS_DEPTH:
        return False
    try:
        return is_deeper_than(json.loads(arguments), MAX_ARGUMENTS_DEPTH)
    except RecursionError:
        return True
    except ValueError:  # they stay text
        return False


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_TYPES


def has_images(message: Message) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any(map(is_image_part, content))


def image_parts(messages: str | list[Message]) -> Iterator[Part]:
    """Yields the messages' image parts, in the order in which the model sees them."""
    if not isinstance(messages, str):
        for message in filter(has_images, messages):
            yield from filter(is_image_part, message["content"])


def with_image_parts(messages: list[Message], changed: Callable[[Part], Part]) -> list[Message]:
    """Returns a copy of the messages with `changed` applied to each image part, in order."""

    def copy(message: Message) -> Message:
        return message | {"content": [changed(part) if is_image_part(part) else part for part in message["content"]]}

    return [copy(message) if has_images(message) else message for message in messages]

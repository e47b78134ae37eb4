"""Finds the stored turn that a request's messages go on from.

Messages are compared by what they say. Clients add keys, give calls other ids, format their arguments anew, trim
white space and drop reasoning, and none of that makes another conversation. Nor does tidying a call's arguments.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from rollout_service.model.tools import Tool, ToolCall, with_parsed_arguments
from rollout_service.records import Message

T = TypeVar("T")
_encode = msgspec.json.Encoder(order="sorted").encode
_UNTIDY = re.compile(r"\Acd [^&]+&&|[\s\\]+")


@dataclass(slots=True, eq=False)
class Node(Generic[T]):
    messages: list[Message]  # as the model saw them, and its own turn at the end. Nodes share them
    turn: T


class Tree(Generic[T]):
    """One episode's turns. `marks` are those of a request: see `marks_of`."""

    def __init__(self) -> None:
        self._nodes: dict[bytes, list[Node[T]]] = {}  # by the mark of their messages, the oldest first
        self._calls: dict[str, ToolCall] = {}  # by id

    def add(self, node: Node[T], marks: list[bytes], stop_string: str | None) -> None:
        """Some clients put the stop string back at the end of the turn."""
        turn = node.messages[-1]
        self._calls.update((call["id"], call) for call in turn.get("tool_calls", ()))
        forms = [turn, turn | {"content": turn["content"] + stop_string}] if stop_string else [turn]
        for form in forms:
            self._nodes.setdefault(_after(marks[len(node.messages) - 1], form), []).append(node)

    def with_calls_as_written(self, messages: list[Message], tools: list[Tool]) -> list[Message]:
        """Puts the model's own call in place of each that the client has only tidied."""

        def as_written(call: ToolCall) -> ToolCall:
            written = self._calls.get(call["id"])
            return written if written and (call == written or _is_tidied(call, written, tools)) else call

        return [
            message | {"tool_calls": list(map(as_written, message["tool_calls"]))}
            if "tool_calls" in message
            else message
            for message in messages
        ]

    def parent_of(self, messages: list[Message], marks: list[bytes]) -> Node[T] | None:
        """The longest that the messages extend. Of several that say the same: the one with their ids, or the newest."""
        for length in range(len(messages) - 1, 0, -1):
            if messages[length]["role"] == "assistant":  # the turn would have to be opened again
                continue
            nodes = [node for node in self._nodes.get(marks[length], ()) if _same_reasoning(node.messages, messages)]
            if nodes:
                return max(reversed(nodes), key=lambda node: _shared_ids(node.messages, messages))
        return None


def marks_of(messages: list[Message], tools: list[Tool]) -> list[bytes]:
    """A digest for each number of first messages, from none to all. Other tools make another conversation."""
    marks = [hashlib.sha256(_encode(tools)).digest()]
    for message in messages:
        marks.append(_after(marks[-1], message))
    return marks


def _after(mark: bytes, message: Message) -> bytes:
    content = message["content"].strip() if message["role"] == "assistant" else message["content"]
    calls = [with_parsed_arguments(call)["function"] for call in message.get("tool_calls", ())]
    return hashlib.sha256(mark + repr(_sorted(calls)).encode() + _encode([message["role"], content])).digest()


def _sorted(value: object) -> object:
    """JSON in one form: keys in order, and 2.0 as 2, which is how JavaScript writes it."""
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return list(map(_sorted, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_tidied(call: ToolCall, written: ToolCall, tools: list[Tool]) -> bool:
    """Claude Code adds defaults, drops unknown keys, converts types, trims lines and takes off a needless `cd`."""
    name = written["function"]["name"]
    theirs, ours = (with_parsed_arguments(each)["function"]["arguments"] for each in (call, written))
    if call["function"]["name"] != name or not isinstance(theirs, dict):
        return False
    schemas = (tool["function"]["parameters"] for tool in tools if tool["function"]["name"] == name)
    known = next((schema.get("properties") for schema in schemas), None)
    return all(
        _bare(theirs[key]) == _bare(value) if key in theirs else isinstance(known, dict) and key not in known
        for key, value in ours.items()
    )


def _bare(value: object) -> str:
    return _UNTIDY.sub("", value if isinstance(value, str) else json.dumps(_sorted(value)))


def _same_reasoning(stored: list[Message], asked: list[Message]) -> bool:
    return all(
        theirs.get("reasoning_content", "").strip() in ("", ours.get("reasoning_content", "").strip())
        for ours, theirs in zip(stored, asked, strict=False)
    )


def _shared_ids(stored: list[Message], asked: list[Message]) -> int:
    return sum(
        ours["tool_calls"][0]["id"] == theirs["tool_calls"][0]["id"]
        for ours, theirs in zip(stored, asked, strict=False)
        if "tool_calls" in ours
    )

"""Finds the stored turn that a request's messages go on from.

Messages are compared by what they say. Clients add keys, give calls other ids, format their arguments anew, trim
white space and drop reasoning, and none of that makes another conversation. Nor does tidying a call's arguments.
"""

import functools
import hashlib
import json
import re
from dataclasses import dataclass

import msgspec

from rollout_service.episodes.agents.exchange import ChatReply
from rollout_service.episodes.transcript import Turn
from rollout_service.model.messages import Tool, ToolCall, with_parsed_arguments
from rollout_service.records import Message

_encode = msgspec.json.Encoder(order="sorted").encode
_UNTIDY = re.compile(r"\Acd [^&]+&&|[\s\\]+")


@dataclass(eq=False, kw_only=True)
class Node(Turn):
    """A turn of an agent's episode, with what is kept of the request that it answered."""

    answer: ChatReply
    digests: list[bytes]  # of the request, until the tree has stored the turn
    has_tools: bool
    has_instructions: bool
    deferred_tools: list[Tool]

    @property
    def said(self) -> list[Message]:
        """The messages that the request added to its parent's."""
        return self.messages[len(self.parent.messages) if self.parent else 0 : -1]

    @property
    def reply(self) -> Message:
        return self.messages[-1]

    @functools.cached_property
    def system(self) -> str:
        return "\n".join(message_text(message) for message in self.messages if message["role"] == "system")


class Tree:
    """One episode's turns, indexed by the digests of their messages."""

    def __init__(self) -> None:
        self._nodes: dict[bytes, list[Node]] = {}  # by the digest of their messages, the oldest first
        self._calls: dict[str, ToolCall] = {}  # by id

    def add(self, node: Node) -> None:
        """Stores a turn under its request's digests, also with its stop string, which some clients put back."""
        turn = node.reply
        stop_string = node.answer.stop_string
        self._calls.update((call["id"], call) for call in turn.get("tool_calls", ()))
        forms = [turn, turn | {"content": turn["content"] + stop_string}] if stop_string else [turn]
        for form in forms:
            self._nodes.setdefault(_after(node.digests[len(node.messages) - 1], form), []).append(node)
        node.digests = []

    def with_calls_as_written(self, messages: list[Message], tools: list[Tool]) -> list[Message]:
        """Replaces each tool call that the client has only tidied with the call as the model wrote it."""

        def as_written(call: ToolCall) -> ToolCall:
            written = self._calls.get(call["id"])
            return written if written and (call == written or _is_tidied(call, written, tools)) else call

        return [
            message | {"tool_calls": list(map(as_written, message["tool_calls"]))}
            if "tool_calls" in message
            else message
            for message in messages
        ]

    def parent_of(self, messages: list[Message], digests: list[bytes]) -> Node | None:
        """Returns the longest stored conversation that the messages extend, or None.

        Of several that say the same, it takes the one with the messages' call ids, or else the newest.
        """
        for length in range(len(messages) - 1, 0, -1):
            if messages[length]["role"] == "assistant":  # the turn would have to be opened again
                continue
            nodes = [node for node in self._nodes.get(digests[length], ()) if _same_reasoning(node.messages, messages)]
            if nodes:
                return max(reversed(nodes), key=lambda node: _shared_ids(node.messages, messages))
        return None


def message_text(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def digests_of(messages: list[Message], tools: list[Tool]) -> list[bytes]:
    """Returns a digest for each prefix of the messages, from the empty one on. Each covers the tools too."""
    digests = [hashlib.sha256(_encode(tools)).digest()]
    for message in messages:
        digests.append(_after(digests[-1], message))
    return digests


def _after(digest: bytes, message: Message) -> bytes:
    content = message["content"].strip() if message["role"] == "assistant" else message["content"]
    calls = [with_parsed_arguments(call)["function"] for call in message.get("tool_calls", ())]
    return hashlib.sha256(digest + repr(_sorted(calls)).encode() + _encode([message["role"], content])).digest()


def _sorted(value: object) -> object:
    """Normalises JSON: keys are in order, and 2.0 becomes 2, which is how JavaScript writes it."""
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return list(map(_sorted, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_tidied(call: ToolCall, written: ToolCall, tools: list[Tool]) -> bool:
    """Whether a call in a request is the model's own, with only the changes that a client makes in passing.

    Claude Code adds defaults, drops unknown keys, converts types, trims lines and takes off a needless `cd`.
    """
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

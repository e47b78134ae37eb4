"""Reads and writes Anthropic's messages API, /v1/messages."""

import itertools
import json
from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec import Struct

from rollout_service.episodes.agents.apis import api
from rollout_service.episodes.agents.apis.api import Content, Event, Json, TokenLimit
from rollout_service.episodes.agents.exchange import ApiError, ChatReply, ChatRequest, ContextFull, unsupported
from rollout_service.model.messages import Tool, assistant_message
from rollout_service.records import Message

_IGNORED = {"thinking", "context_management"}
_PINGS_FOR_A_DELTA = 24
_STOP_REASONS = {"end": "end_turn", "stop_string": "stop_sequence", "calls": "tool_use", "length": "max_tokens"}
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
}


class _Text(Struct, tag="text"):
    text: str


class _Image(Struct, tag="image"):
    source: Json


class _Thinking(Struct, tag="thinking"):
    thinking: str


class _Call(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class _Result(Struct, tag="tool_result"):
    tool_use_id: str
    content: Content = None


class _Addition(Struct, tag="tool_addition"):
    tool: Json


class _Removal(Struct, tag="tool_removal"):
    tool: Json


_Block = _Text | _Image | _Thinking | _Call | _Result | _Addition | _Removal


class _Message(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Block]


class _Choice(Struct):
    type: str


class _Body(Struct):
    messages: list[_Message]
    system: Content = None
    tools: list[Json] | None = None
    tool_choice: _Choice | None = None
    max_tokens: TokenLimit = None
    stop_sequences: list[str] | None = None
    output_config: Json | None = None
    stream: bool | None = None


def read(body: Json) -> ChatRequest:
    fields = api.fields_of(body, _Body, _IGNORED, {})
    if fields.output_config and fields.output_config.get("format"):
        raise unsupported("output_config.format")
    tools = api.tools_of(fields.tools, "custom")
    shown = [tool for tool, schema in zip(tools, fields.tools or (), strict=True) if not schema.get("defer_loading")]
    by_name = {tool["function"]["name"]: tool for tool in tools}
    system = api.system_text_of(fields.system)
    messages = [{"role": "system", "content": system}] if system else []
    for role, same in itertools.groupby(fields.messages, key=lambda message: message.role):  # the API joins them
        blocks = [_with_tools_as_text(block, by_name) for message in same for block in _blocks_in(message)]
        if role != "user" and any(isinstance(block, _Image) for block in blocks):
            raise unsupported("content", f" of the type 'image' in a message of the {role}")
        messages += [_turn(blocks)] if role == "assistant" else _said(role, blocks)
    return ChatRequest(
        messages=messages,
        tools=shown,
        deferred_tools=[tool for tool in by_name.values() if tool not in shown],
        may_call=api.may_call(fields.tool_choice and fields.tool_choice.type),
        max_tokens=fields.max_tokens,
        stop=fields.stop_sequences or [],
    )


def write(reply: ChatReply, model: str) -> Json:
    content: list[Json] = []
    if reply.reasoning:
        content.append({"type": "thinking", "thinking": reply.reasoning, "signature": reply.id})
    if reply.content or not reply.calls:
        content.append({"type": "text", "text": reply.content})
    for call in reply.calls:
        arguments = json.loads(call["function"]["arguments"])
        content.append({"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments})
    return {
        "id": f"msg_{reply.id}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        "stop_reason": _STOP_REASONS[reply.finish],
        "stop_sequence": reply.stop_string,
        "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.tokens},
    }


def opening(blank: Json) -> list[Event]:
    begun = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": blank["usage"] | {"output_tokens": 0}}
    return [("message_start", {"type": "message_start", "message": blank | begun})]


def ping(blank: Json, number: int) -> list[Event]:
    """Keeps a stream alive. Claude Code stops counting pings after five minutes, so a few are empty deltas."""
    if number % _PINGS_FOR_A_DELTA:
        return [("ping", {"type": "ping"})]
    nothing = {"delta": {"stop_reason": None, "stop_sequence": None}, "usage": {"output_tokens": 0}}
    return [("message_delta", {"type": "message_delta", **nothing})]


def failure(blank: Json, refusal: ApiError) -> list[Event]:
    return [("error", error(refusal))]


def events(written: Json, body: Json) -> Iterator[Event]:
    ending = {key: written[key] for key in ("stop_reason", "stop_sequence")}
    steps: list[tuple[str, Json]] = []
    for index, block in enumerate(written["content"]):
        emptied, deltas = _in_pieces(block)
        steps.append(("content_block_start", {"index": index, "content_block": block | emptied}))
        steps += [("content_block_delta", {"index": index, "delta": delta}) for delta in deltas]
        steps.append(("content_block_stop", {"index": index}))
    steps += [("message_delta", {"delta": ending, "usage": written["usage"]}), ("message_stop", {})]
    for name, data in steps:
        yield name, {"type": name, **data}


def error(error: ApiError) -> Json:
    message = str(error)
    if isinstance(error, ContextFull):
        message = f"prompt is too long: {error.tokens} tokens > {error.context - 1} maximum"
    return {"type": "error", "error": {"type": _ERROR_TYPES[error.status], "message": message}}


def _blocks_in(message: _Message) -> list[_Block]:
    return [_Text(message.content)] if isinstance(message.content, str) else message.content


def _with_tools_as_text(block: _Block, tools: dict[str, Tool]) -> _Block:
    """Replaces a block's references to deferred tools with their schemas, so that earlier tokens stay as they were.

    A tool that the block itself defines is added to `tools`.
    """

    def schema_of(name: object) -> str:
        if not isinstance(name, str) or name not in tools:
            raise ApiError(f"A tool_reference names {name!r}, which is not among the tools.", param="messages")
        return api.schema_text(tools[name])

    match block:
        case _Result(call_id, list(parts)):
            return _Result(
                call_id,
                [
                    {"type": "text", "text": schema_of(part.get("tool_name"))}
                    if part.get("type") == "tool_reference"
                    else part
                    for part in parts
                ],
            )
        case _Addition({"type": "tool_reference", "name": name}):
            return _Text(f"This tool can now be called: {schema_of(name)}")
        case _Addition({"type": "tool_definition", "definition": dict(definition)}):
            [tool] = api.tools_of([definition], "custom")
            tools[tool["function"]["name"]] = tool
            return _Text(f"This tool can now be called: {api.schema_text(tool)}")
        case _Removal({"type": "tool_reference", "name": name}):
            return _Text(f"The tool {name} can no longer be called.")
        case _Addition(tool) | _Removal(tool):
            raise unsupported("content", f" that adds or removes a tool of the type {tool.get('type')!r}")
    return block


def _turn(blocks: list[_Block]) -> Message:
    content = "".join(block.text for block in blocks if isinstance(block, _Text))
    reasoning = "\n".join(block.thinking for block in blocks if isinstance(block, _Thinking))
    calls = [api.call_of(block.id, block.name, block.input) for block in blocks if isinstance(block, _Call)]
    return assistant_message(content, reasoning, calls)


def _said(role: str, blocks: list[_Block]) -> list[Message]:
    """Converts a message's blocks. Each tool result becomes a message of its own, as chat templates expect."""
    messages = [
        {"role": "tool", "content": api.content_of(block.content), "tool_call_id": block.tool_use_id}
        for block in blocks
        if isinstance(block, _Result)
    ]
    if parts := [msgspec.to_builtins(block) for block in blocks if isinstance(block, _Text | _Image)]:
        messages.append({"role": role, "content": api.content_of(parts)})
    return messages


def _in_pieces(block: Json) -> tuple[Json, list[Json]]:
    """Splits a block for a stream, into the fields that start empty and the deltas that fill them."""
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    names = ["text"] if block["type"] == "text" else ["thinking", "signature"]
    return dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]

"""Anthropic's /v1/messages."""

import itertools
import json
from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec import Struct

from rollout_service.agents.apis import api
from rollout_service.agents.apis.api import Content, Event, Json, TokenLimit
from rollout_service.agents.exchange import ApiError, ChatReply, ChatRequest, ContextFull, unsupported
from rollout_service.model.tools import assistant_message, tool_call
from rollout_service.records import Message

_IGNORED = {"thinking", "context_management"}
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


_Block = _Text | _Image | _Thinking | _Call | _Result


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
    """As `ChatApi.read`."""
    fields = api.fields_of(body, _Body, _IGNORED, {})
    if fields.output_config and fields.output_config.get("format"):
        raise unsupported("output_config.format")
    messages = [{"role": "system", "content": api.text_of(fields.system)}] if fields.system else []
    for role, same in itertools.groupby(fields.messages, key=lambda message: message.role):  # the API joins them
        blocks = [block for message in same for block in _blocks_in(message)]
        if role != "user" and any(isinstance(block, _Image) for block in blocks):
            raise unsupported("content", f" of the type 'image' in a message of the {role}")
        messages += [_turn(blocks)] if role == "assistant" else _said(role, blocks)
    return ChatRequest(
        messages=messages,
        tools=api.tools_of(fields.tools, "custom"),
        may_call=api.may_call(fields.tool_choice and fields.tool_choice.type),
        max_tokens=fields.max_tokens,
        stream=bool(fields.stream),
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


def events(written: Json, body: Json) -> Iterator[Event]:
    """As `ChatApi.events`."""
    ending = {key: written[key] for key in ("stop_reason", "stop_sequence")}
    begun: Json = written | dict.fromkeys(ending) | {"content": [], "usage": written["usage"] | {"output_tokens": 0}}
    steps: list[tuple[str, Json]] = [("message_start", {"message": begun})]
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


def _turn(blocks: list[_Block]) -> Message:
    content = "".join(block.text for block in blocks if isinstance(block, _Text))
    reasoning = "\n".join(block.thinking for block in blocks if isinstance(block, _Thinking))
    calls = [
        tool_call(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
        for block in blocks
        if isinstance(block, _Call)
    ]
    return assistant_message(content, reasoning, calls)


def _said(role: str, blocks: list[_Block]) -> list[Message]:
    """Tools' results are blocks of the user's message here, and messages of their own in chat templates."""
    messages = [
        {"role": "tool", "content": api.content_of(block.content), "tool_call_id": block.tool_use_id}
        for block in blocks
        if isinstance(block, _Result)
    ]
    if parts := [msgspec.to_builtins(block) for block in blocks if isinstance(block, _Text | _Image)]:
        messages.append({"role": role, "content": api.content_of(parts)})
    return messages


def _in_pieces(block: Json) -> tuple[Json, list[Json]]:
    """The fields that are empty when the block starts, and the deltas that fill them."""
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    names = ["text"] if block["type"] == "text" else ["thinking", "signature"]
    return dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]

"""OpenAI's /v1/responses."""

import time
from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec import Struct

from rollout_service.episodes.agents.apis import api
from rollout_service.episodes.agents.apis.api import Content, Event, Json, TokenLimit
from rollout_service.episodes.agents.apis.responses_tools import SEARCH, ResponsesTools, flat_name, item_of
from rollout_service.episodes.agents.exchange import ApiError, ChatReply, ChatRequest, custom_call, unsupported
from rollout_service.model.tools import ToolCall, assistant_message
from rollout_service.records import Message

_IGNORED = {"reasoning", "stream_options", "client_metadata"}
_DEFAULTS = {"truncation": "disabled", "include": ["reasoning.encrypted_content"]}  # the reasoning is given as text
_ID_PREFIX = "resp_"

error = api.openai_error


class _Said(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class _Thought(Struct):
    text: str


class _Reasoning(Struct, tag="reasoning"):
    content: list[_Thought] | None = None
    summary: list[_Thought] | None = None


class _Call(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomCall(Struct, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _Search(Struct, tag="tool_search_call"):
    call_id: str
    arguments: Json


class _Result(Struct, tag="function_call_output"):
    call_id: str
    output: Content


class _CustomResult(_Result, tag="custom_tool_call_output"):
    pass


class _Found(Struct, tag="tool_search_output"):
    call_id: str
    tools: list[Json]


_Item = _Said | _Reasoning | _Call | _CustomCall | _Search | _Result | _CustomResult | _Found


class _Text(Struct):
    format: Json | None = None


class _Body(Struct):
    input: str | list[Json] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    max_output_tokens: TokenLimit = None
    text: _Text | None = None
    stream: bool | None = None


def read(body: Json) -> ChatRequest:
    """Reads a request's body."""
    fields = api.fields_of(body, _Body, _IGNORED, _DEFAULTS)
    if fields.text and fields.text.format not in (None, {"type": "text"}):
        raise unsupported("text.format")
    items = [{"role": "user", "content": fields.input}] if isinstance(fields.input, str) else fields.input
    toolbox = ResponsesTools()
    toolbox.declare(fields.tools or [])
    return ChatRequest(
        messages=_messages(msgspec.convert([{"type": "message"} | item for item in items], list[_Item]), toolbox),
        tools=toolbox.shown,
        deferred_tools=toolbox.deferred,
        call_forms=toolbox.forms,
        may_call=api.may_call(fields.tool_choice),
        max_tokens=fields.max_output_tokens,
        stream=bool(fields.stream),
        instructions=fields.instructions or "",
        previous_id=fields.previous_response_id and fields.previous_response_id.removeprefix(_ID_PREFIX),
    )


def write(reply: ChatReply, model: str) -> Json:
    cut = reply.finish == "length"
    return {
        "id": _ID_PREFIX + reply.id,
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "incomplete" if cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
        "error": None,
        "output": list(_output(reply)),
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.tokens,
        },
    }


def write_count(tokens: int) -> Json:
    return {"object": "response.input_tokens", "input_tokens": tokens}


def opening(blank: Json) -> list[Event]:
    """The events that begin a stream."""
    return [_event("created", {"response": _begun(blank)}), *ping(blank, 0)]


def ping(blank: Json, number: int) -> list[Event]:
    """The events that keep a stream alive."""
    return [_event("in_progress", {"response": _begun(blank)})]


def failure(blank: Json, refusal: ApiError) -> list[Event]:
    """Two events for an error. Codex reads the first, and retries on most codes. SDKs raise on the second."""
    code = "context_length_exceeded" if refusal.reason == "context_full" else "invalid_prompt"
    failed = _begun(blank) | {"status": "failed", "error": {"code": code, "message": str(refusal)}}
    told = error(refusal)
    return [_event("failed", {"response": failed}), ("error", told | told["error"] | _numbered("error"))]


def events(written: Json, body: Json) -> Iterator[Event]:
    """The events of a whole reply."""
    for index, item in enumerate(written["output"]):
        yield from (_event(name, data | {"output_index": index}) for name, data in _steps_of(item))
    yield _event(written["status"], {"response": written})


def _begun(written: Json) -> Json:
    return written | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}


def _event(name: str, data: Json) -> Event:
    return f"response.{name}", _numbered(f"response.{name}") | data


def _numbered(kind: str) -> Json:
    return {"type": kind, "sequence_number": None}  # the stream fills it in


def _messages(items: list[_Item], toolbox: ResponsesTools) -> list[Message]:
    """One turn of the model is several items: its reasoning, its text and each call."""
    messages: list[Message] = []

    def turn() -> Message:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append(assistant_message("", "", []))
        return messages[-1]

    for item in items:
        match item:
            case _Reasoning():
                if reasoning := "\n".join(thought.text for thought in item.content or item.summary or ()):
                    turn()["reasoning_content"] = reasoning
            case _Said("assistant", content):
                turn()["content"] += api.text_of(content, between="")
            case _Call() | _CustomCall() | _Search():
                turn().setdefault("tool_calls", []).append(_call_of(item))
            case _Found(call_id, tools):
                messages.append({"role": "tool", "content": toolbox.load(tools), "tool_call_id": call_id})
            case _Result(call_id, output):
                messages.append({"role": "tool", "content": api.content_of(output), "tool_call_id": call_id})
            case _Said("user", content):
                messages.append({"role": "user", "content": api.content_of(content)})
            case _Said(_, content):
                messages.append({"role": "system", "content": api.system_text_of(content)})
    return messages


def _call_of(item: _Call | _CustomCall | _Search) -> ToolCall:
    if isinstance(item, _Search):
        return api.call_of(item.call_id, SEARCH, item.arguments)
    name = flat_name(item.name, item.namespace)
    if isinstance(item, _CustomCall):
        return custom_call(item.call_id, name, item.input)
    return api.call_of(item.call_id, name, item.arguments)


def _output(reply: ChatReply) -> Iterator[Json]:
    if reply.reasoning:
        thought = {"type": "reasoning_text", "text": reply.reasoning}
        yield {"type": "reasoning", "id": f"rs_{reply.id}", "summary": [], "content": [thought]}
    if reply.content or not reply.calls:
        text = {"type": "output_text", "text": reply.content, "annotations": []}
        status = "incomplete" if reply.finish == "length" else "completed"
        yield {"type": "message", "id": f"msg_{reply.id}", "role": "assistant", "status": status, "content": [text]}
    for call in reply.calls:
        yield item_of(call, reply.call_forms.get(call["function"]["name"]))


def _steps_of(item: Json) -> Iterator[tuple[str, Json]]:
    place = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"arguments": "", "status": "in_progress"}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
    elif item["type"] == "custom_tool_call":
        yield "output_item.added", {"item": item | {"input": "", "status": "in_progress"}}
        yield "custom_tool_call_input.delta", place | {"delta": item["input"]}
        yield "custom_tool_call_input.done", place | {"input": item["input"]}
    elif item["type"] == "tool_search_call":
        yield "output_item.added", {"item": item | {"status": "in_progress"}}
    else:
        [part] = item["content"]
        place["content_index"] = 0
        yield "output_item.added", {"item": item | {"content": [], "status": "in_progress"}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}


class GivenItems:
    def __init__(self) -> None:
        self._items: dict[str, Json] = {}
        self._reply_ids: dict[str, str] = {}  # by the id of a stream that began before its reply had one

    def add(self, written: Json, *, streamed_as: str | None = None) -> None:
        """Takes a reply in any API. Only responses have an output."""
        if "output" in written:
            self._items.update((item["id"], item) for item in written["output"])
            if streamed_as:
                self._reply_ids[streamed_as] = written["id"]

    def resolve(self, body: Json) -> None:
        """Puts each item in place of the reference to it. Raises `ApiError`."""
        if isinstance(previous := body.get("previous_response_id"), str):
            body["previous_response_id"] = self._reply_ids.get(previous, previous)
        if isinstance(body.get("input"), list):
            body["input"] = [self._item(each["id"]) if _is_a_reference(each) else each for each in body["input"]]

    def _item(self, item_id: object) -> Json:
        if not isinstance(item_id, str) or item_id not in self._items:
            raise ApiError(
                f"An item_reference names {item_id!r}, which this episode has not been given.", param="input"
            )
        return self._items[item_id]


def _is_a_reference(item: object) -> bool:
    if not isinstance(item, dict) or "id" not in item:
        return False
    return item.get("type") == "item_reference" or (not item.get("type") and "role" not in item)

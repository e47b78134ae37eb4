"""Reads and writes OpenAI's Responses API, /v1/responses. Chat templates get all its kinds of tools as functions."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import msgspec
from msgspec import Struct

from rollout_service.episodes.agents.apis import api
from rollout_service.episodes.agents.apis.api import Content, Event, Json, TokenLimit
from rollout_service.episodes.agents.exchange import (
    ApiError,
    CallForm,
    ChatReply,
    ChatRequest,
    custom_call,
    unsupported,
)
from rollout_service.model.messages import Tool, ToolCall, assistant_message
from rollout_service.records import Message

_IGNORED = {"reasoning", "stream_options", "client_metadata"}
_DEFAULTS = {"truncation": "disabled", "include": ["reasoning.encrypted_content"]}  # the reasoning is given as text
_ID_PREFIX = "resp_"

error = api.openai_error
_SEARCH = "tool_search"
_FREE_TEXT = {"type": "string", "description": "The tool's whole input, as plain text."}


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


class _Format(Struct):
    syntax: str = ""
    definition: str = ""


class _Schema(Struct):
    """The fields of a tool's schema that decide how it becomes a plain function."""

    type: str | None = None
    name: str = ""
    description: str | None = None
    defer_loading: bool | None = None
    tools: list[Json] = []  # a namespace's
    format: _Format | None = None  # a custom tool's
    execution: str = "server"  # a search's


@dataclass(slots=True)
class _Tools:
    """One request's tools as plain functions, with the form in which the client knows each."""

    shown: list[Tool] = field(default_factory=list)
    deferred: list[Tool] = field(default_factory=list)
    forms: dict[str, CallForm] = field(default_factory=dict)  # by the name that the model knows

    def declare(self, schemas: list[Json]) -> None:
        for tool, is_deferred in self._read(schemas, None):
            (self.deferred if is_deferred else self.shown).append(tool)

    def load(self, schemas: list[Json]) -> str:
        """Adds the tools that a search has found, and returns the text in which the model is shown them."""
        tools = [tool for tool, _ in self._read(schemas, None)]
        self.deferred += tools
        return "\n".join(map(api.schema_text, tools)) or "No tools were found."

    def _read(self, schemas: list[Json], namespace: _Schema | None) -> list[tuple[Tool, bool]]:
        """Returns each schema as a plain function, and whether it is deferred."""
        tools = []
        for schema in schemas:
            fields = msgspec.convert(schema, _Schema)
            if fields.type == "namespace" and not namespace:
                tools += self._read(fields.tools, fields)
                continue
            [tool] = api.tools_of([_as_a_function(schema, fields)], "function")
            function = tool["function"]
            form = CallForm(fields.type or "function", function["name"], namespace.name if namespace else None)
            function["name"] = _flat_name(form.name, form.namespace)
            if namespace and namespace.description:
                function["description"] = f"{namespace.description}\n{function['description']}"
            if self.forms.setdefault(function["name"], form) != form:
                raise ApiError(f"tools: two would have the name {function['name']}.", param="tools")
            tools.append((tool, bool(fields.defer_loading)))
        return tools


class GivenItems:
    """The output items that one episode has been given, which a later request may name by their ids."""

    def __init__(self) -> None:
        self._items: dict[str, Json] = {}
        self._reply_ids: dict[str, str] = {}  # by the id of a stream that began before its reply had one

    def add(self, written: Json, *, streamed_as: str | None = None) -> None:
        """Records the items of a written reply. A reply in another API has none."""
        if "output" in written:
            self._items.update((item["id"], item) for item in written["output"])
            if streamed_as:
                self._reply_ids[streamed_as] = written["id"]

    def resolve(self, body: Json) -> None:
        """Replaces each reference in a request's body with the item that it names. Raises `ApiError`."""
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


def read(body: Json) -> ChatRequest:
    fields = api.fields_of(body, _Body, _IGNORED, _DEFAULTS)
    if fields.text and fields.text.format not in (None, {"type": "text"}):
        raise unsupported("text.format")
    items = [{"role": "user", "content": fields.input}] if isinstance(fields.input, str) else fields.input
    toolbox = _Tools()
    toolbox.declare(fields.tools or [])
    return ChatRequest(
        messages=_messages(msgspec.convert([{"type": "message"} | item for item in items], list[_Item]), toolbox),
        tools=toolbox.shown,
        deferred_tools=toolbox.deferred,
        call_forms=toolbox.forms,
        may_call=api.may_call(fields.tool_choice),
        max_tokens=fields.max_output_tokens,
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


def opening(blank: Json) -> list[Event]:
    return [_event("created", {"response": _begun(blank)}), *ping(blank, 0)]


def ping(blank: Json, number: int) -> list[Event]:
    return [_event("in_progress", {"response": _begun(blank)})]


def failure(blank: Json, refusal: ApiError) -> list[Event]:
    """Ends a stream with two errors. Codex reads the first, and retries on most codes. SDKs raise on the second."""
    code = "context_length_exceeded" if refusal.reason == "context_full" else "invalid_prompt"
    failed = _begun(blank) | {"status": "failed", "error": {"code": code, "message": str(refusal)}}
    told = error(refusal)
    return [_event("failed", {"response": failed}), ("error", told | told["error"] | _numbered("error"))]


def events(written: Json, body: Json) -> Iterator[Event]:
    for index, item in enumerate(written["output"]):
        yield from (_event(name, data | {"output_index": index}) for name, data in _steps_of(item))
    yield _event(written["status"], {"response": written})


def _begun(written: Json) -> Json:
    return written | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}


def _event(name: str, data: Json) -> Event:
    return f"response.{name}", _numbered(f"response.{name}") | data


def _numbered(kind: str) -> Json:
    return {"type": kind, "sequence_number": None}  # the stream fills it in


def _messages(items: list[_Item], toolbox: _Tools) -> list[Message]:
    """Converts input items to messages. The model's reasoning, text and calls are separate items of one turn."""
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
        return api.call_of(item.call_id, _SEARCH, item.arguments)
    name = _flat_name(item.name, item.namespace)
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
        yield _item_of(call, reply.call_forms.get(call["function"]["name"]))


def _steps_of(item: Json) -> Iterator[tuple[str, Json]]:
    where = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"arguments": "", "status": "in_progress"}}
        yield "function_call_arguments.delta", where | {"delta": item["arguments"]}
        yield "function_call_arguments.done", where | {"name": item["name"], "arguments": item["arguments"]}
    elif item["type"] == "custom_tool_call":
        yield "output_item.added", {"item": item | {"input": "", "status": "in_progress"}}
        yield "custom_tool_call_input.delta", where | {"delta": item["input"]}
        yield "custom_tool_call_input.done", where | {"input": item["input"]}
    elif item["type"] == "tool_search_call":
        yield "output_item.added", {"item": item | {"status": "in_progress"}}
    else:
        [part] = item["content"]
        where["content_index"] = 0
        yield "output_item.added", {"item": item | {"content": [], "status": "in_progress"}}
        yield "content_part.added", where | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", where | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", where | {"text": part["text"], "logprobs": []}
        yield "content_part.done", where | {"part": part}
    yield "output_item.done", {"item": item}


def _is_a_reference(item: object) -> bool:
    if not isinstance(item, dict) or "id" not in item:
        return False
    return item.get("type") == "item_reference" or (not item.get("type") and "role" not in item)


def _flat_name(name: str, namespace: str | None) -> str:
    """Returns the name by which the model knows a tool, which includes its namespace."""
    return f"{namespace.rstrip('_')}__{name}" if namespace and namespace != "functions" else name


def _item_of(call: ToolCall, form: CallForm | None) -> Json:
    """Returns the output item that makes the client run this call."""
    name = call["function"]["name"]
    arguments = call["function"]["arguments"]
    form = form or CallForm("function", name, None)
    item = {"call_id": call["id"], "status": "completed"}
    if form.kind == _SEARCH:
        searched = {"execution": "client", "arguments": json.loads(arguments)}
        return {"type": "tool_search_call", "id": f"tsc_{call['id']}", **item, **searched}
    item |= {"name": form.name} | ({"namespace": form.namespace} if form.namespace else {})
    if form.kind == "custom":
        return {"type": "custom_tool_call", "id": f"ctc_{call['id']}", **item, "input": json.loads(arguments)["input"]}
    return {"type": "function_call", "id": f"fc_{call['id']}", **item, "arguments": arguments}


def _as_a_function(schema: Json, fields: _Schema) -> Json:
    if fields.type == _SEARCH:
        if fields.execution != "client":
            raise unsupported("tools", f" of the type {_SEARCH!r} that the server runs")
        return schema | {"type": "function", "name": _SEARCH}
    if fields.type != "custom":
        return schema
    description = fields.description or ""
    if fields.format and fields.format.definition:
        description += f"\nIts input follows this {fields.format.syntax} grammar:\n{fields.format.definition}"
    parameters = {"type": "object", "properties": {"input": _FREE_TEXT}, "required": ["input"]}
    return {"name": fields.name, "description": description, "parameters": parameters}

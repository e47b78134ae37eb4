"""Reads and writes OpenAI's chat completions API, /v1/chat/completions."""

import time
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from rollout_service.episodes.agents.apis import api
from rollout_service.episodes.agents.apis.api import Content, Event, Json, TokenLimit
from rollout_service.episodes.agents.exchange import ApiError, ChatReply, ChatRequest
from rollout_service.model.messages import assistant_message
from rollout_service.records import Message

_IGNORED = {"stream_options", "reasoning_effort", "verbosity"}
_DEFAULTS = {"n": 1, "response_format": {"type": "text"}, "modalities": ["text"]}
_FINISH_REASONS = {"end": "stop", "stop_string": "stop", "calls": "tool_calls", "length": "length"}

error = api.openai_error


class _Function(Struct):
    name: str
    arguments: str | Json = "{}"


class _Call(Struct):
    function: _Function
    id: str = ""


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # as OpenRouter and some servers name it
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class _Body(Struct):
    messages: list[_Message]
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    max_tokens: TokenLimit = None
    max_completion_tokens: TokenLimit = None
    stop: str | list[str] | None = None
    stream: bool | None = None


def read(body: Json) -> ChatRequest:
    fields = api.fields_of(body, _Body, _IGNORED, _DEFAULTS)
    return ChatRequest(
        messages=list(map(_message, fields.messages)),
        tools=api.tools_of(fields.tools, "function"),
        may_call=api.may_call(fields.tool_choice),
        max_tokens=fields.max_completion_tokens or fields.max_tokens,
        stop=[fields.stop] if isinstance(fields.stop, str) else fields.stop or [],
    )


def write(reply: ChatReply, model: str) -> Json:
    message = assistant_message(reply.content, reply.reasoning, reply.calls)
    if reply.calls and not reply.content:
        message["content"] = None
    return {
        "id": f"chatcmpl-{reply.id}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": _FINISH_REASONS[reply.finish], "logprobs": None}],
        "usage": {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.tokens,
            "total_tokens": reply.prompt_tokens + reply.tokens,
        },
    }


def opening(blank: Json) -> list[Event]:
    return []  # the first chunk has the turn


def ping(blank: Json, number: int) -> list[Event]:
    return []  # this API has no such event


def failure(blank: Json, error: ApiError) -> list[Event]:
    return [("error", api.openai_error(error))]


def events(written: Json, body: Json) -> Iterator[Event]:
    [choice] = written["choices"]
    chunk = {key: written[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
    yield None, chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield None, chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    options = body.get("stream_options")
    if isinstance(options, dict) and options.get("include_usage"):
        yield None, chunk | {"choices": [], "usage": written["usage"]}
    yield None, "[DONE]"


def _message(message: _Message) -> Message:
    if message.role == "assistant":
        calls = [api.call_of(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or ()]
        reasoning = message.reasoning_content or message.reasoning or ""
        return assistant_message(api.text_of(message.content, between=""), reasoning, calls)
    role = "system" if message.role == "developer" else message.role
    answered = {"tool_call_id": message.tool_call_id} if role == "tool" and message.tool_call_id else {}
    content = api.system_text_of(message.content) if role == "system" else api.content_of(message.content)
    return {"role": role, "content": content, **answered}

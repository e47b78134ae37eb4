"""The interface of a chat API's module, and the readers of fields, content and tools that the APIs share."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Protocol, TypeVar

import msgspec
from msgspec import Meta, Struct

from rollout_service.episodes.agents.exchange import ApiError, ChatReply, ChatRequest, unsupported
from rollout_service.images.sources import unwrapped
from rollout_service.model.messages import (
    MAX_ARGUMENTS_DEPTH,
    Tool,
    ToolCall,
    are_too_deep,
    is_image_part,
    tool_call,
    tool_of,
)

Json = dict[str, Any]
Event = tuple[str | None, Json | str]  # of a stream: its name, and its data
Content = str | list[Json] | None
TokenLimit = Annotated[int, Meta(ge=1)] | None
B = TypeVar("B", bound=Struct)

# A request's sampling settings are ignored, since the run's own apply.
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"}
_PENALTIES = {"frequency_penalty", "presence_penalty", "repetition_penalty"}
# Hints are ignored, since they change nothing that an agent can rely on.
_HINTS = {"model", "metadata", "user", "safety_identifier", "service_tier", "store", "parallel_tool_calls"}
_CACHING = {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"}
_IGNORED = _SAMPLING | _PENALTIES | _HINTS | _CACHING
_TEXT_PARTS = ("text", "input_text", "output_text")
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class ChatApi(Protocol):
    """The functions that the module of each chat API has."""

    def read(self, body: Json) -> ChatRequest:
        """Parses a request's body. Raises `ApiError` or `msgspec.ValidationError`."""

    def write(self, reply: ChatReply, model: str) -> Json: ...

    def opening(self, blank: Json) -> list[Event]:
        """Returns the events that begin a stream before its turn is made. `blank` is a written, empty reply."""

    def ping(self, blank: Json, number: int) -> list[Event]:
        """Returns the empty events that keep a stream alive, as some clients ignore comments. `number` begins at 1."""

    def events(self, written: Json, body: Json) -> Iterator[Event]:
        """Yields a written reply as the remaining events of a stream."""

    def failure(self, blank: Json, error: ApiError) -> list[Event]:
        """Returns the events that end a stream with an error."""

    def error(self, error: ApiError) -> Json: ...


def fields_of(body: Json, kind: type[B], ignored: set[str], defaults: Mapping[str, object]) -> B:
    """Parses a body, and refuses by name any unknown field that is set to other than its value in `defaults`."""
    for name in sorted(body.keys() - _IGNORED - ignored - set(kind.__struct_fields__)):
        if body[name] and body[name] != defaults.get(name):
            raise unsupported(name)
    return msgspec.convert(body, kind)


def text_of(content: Content, between: str = "\n") -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.get("type") not in _TEXT_PARTS:
            raise unsupported("content", f" of the type {part.get('type')!r}")
    return between.join(msgspec.convert([part.get("text") for part in content], list[str]))


def system_text_of(content: Content) -> str:
    """Returns a system message's text without Claude Code's billing line, which may change with each request."""
    return _BILLING_LINE.sub("", text_of(content))


def content_of(content: Content) -> str | list[Json]:
    """Returns a message's content as text, or if it has images as a list of text parts and `image` parts."""
    if not isinstance(content, list) or not any(map(is_image_part, content)):
        return text_of(content)
    parts: list[Json] = []
    for are_images, same in itertools.groupby(content, is_image_part):
        if are_images:
            parts += [{"type": "image", "image": _image_in(part)} for part in same]
        else:
            parts.append({"type": "text", "text": text_of(list(same))})
    return parts


def _image_in(part: Json) -> str:
    image = unwrapped(part)
    if not isinstance(image, str):
        raise unsupported("content", f" of the type {part['type']!r} without the image's data")
    return image


def tools_of(schemas: list[Json] | None, own_type: str) -> list[Tool]:
    """Parses a request's tools, and refuses any whose type is not `own_type`, the one that the client runs."""
    for schema in schemas or ():
        if (schema.get("type") or own_type) != own_type:
            raise unsupported("tools", f" of the type {schema['type']!r}")
    try:
        return [tool_of(schema) for schema in schemas or ()]
    except ValueError as error:
        raise ApiError(f"tools: {error}.", param="tools") from None


def schema_text(tool: Tool) -> str:
    """Returns the text in which the model is shown a tool that a search has found."""
    return json.dumps(tool, ensure_ascii=False)


def call_of(call_id: str, name: str, arguments: str | Json) -> ToolCall:
    """Parses a tool call in a request's history. Raises `ApiError` if its arguments are nested too deep."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    if are_too_deep(text):
        raise ApiError(f"The arguments of a call of {name} are nested more than {MAX_ARGUMENTS_DEPTH} deep.")
    return tool_call(call_id, name, text)


def may_call(tool_choice: object) -> bool:
    """Whether `tool_choice` lets the model call tools. Naming one is refused, as that would change the policy.

    A demand for any call is accepted and left to the prompt, since many agents send one.
    """
    if tool_choice not in (None, "auto", "required", "any", "none"):
        raise unsupported("tool_choice", " that names a tool")
    return tool_choice != "none"


def openai_error(error: ApiError) -> Json:
    return {"error": {"message": str(error), "type": "invalid_request_error", "param": error.param, "code": error.code}}

"""An agent's request, the reply and the errors, in one form for all the chat APIs."""

import json
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rollout_service.errors import shorten
from rollout_service.model.messages import Tool, ToolCall, tool_call
from rollout_service.records import Message

Reason = Literal[
    "bad_image",
    "bad_key",
    "bad_request",
    "chat_template",
    "context_full",
    "engine",
    "over",
    "too_large",
    "unknown_path",
    "unsupported",
]
_LONGEST_ERROR = 1000  # characters, since it may quote the request


class CallForm(NamedTuple):
    """A tool's kind and name as the client knows it. The model is shown every tool as a plain function."""

    kind: str  # the tool's type in the Responses API
    name: str
    namespace: str | None


@dataclass(slots=True, kw_only=True)
class ChatRequest:
    """An agent's request for one turn. Its messages are in OpenAI's chat form, with only the keys that we read."""

    messages: list[Message]
    tools: list[Tool]
    deferred_tools: list[Tool] = field(default_factory=list)  # they may be called, but only a search shows them
    call_forms: dict[str, CallForm] = field(default_factory=dict)  # by the name that the model knows
    may_call: bool  # whether the agent takes tool calls in the reply
    max_tokens: int | None
    stop: list[str] = field(default_factory=list)
    # The Responses API's: a system message that a later request does not inherit, and the reply to go on from.
    instructions: str = ""
    previous_id: str | None = None
    is_retry: bool = False  # by the client's own word
    only_counts: bool = False  # it wants no turn, but the reply's `prompt_tokens`

    def as_it_comes_back(self, call: ToolCall) -> ToolCall:
        """Returns a tool call as the client will send it back in later requests.

        A custom tool takes one text. If the model has written other arguments, that text is their JSON.
        """
        name = call["function"]["name"]
        written = call["function"]["arguments"]
        if name not in self.call_forms or self.call_forms[name].kind != "custom":
            return call
        arguments = json.loads(written)
        is_text = arguments.keys() == {"input"} and isinstance(arguments["input"], str)
        return call if is_text else custom_call(call["id"], name, written)


@dataclass(slots=True, kw_only=True)
class ChatReply:
    """The model's turn in answer to a `ChatRequest`."""

    id: str = ""
    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    call_forms: dict[str, CallForm] = field(default_factory=dict)  # as the request's
    finish: Literal["end", "calls", "length", "stop_string"] = "end"
    stop_string: str | None = None
    prompt_tokens: int = 0
    tokens: int = 0


class ApiError(Exception):
    """The refusal of an agent's request, which the agent gets as an HTTP error. Metrics count it by `reason`."""

    def __init__(
        self,
        message: str,
        *,
        reason: Reason = "bad_request",
        status: int = 400,
        code: str | None = None,
        param: str | None = None,
    ) -> None:
        super().__init__(shorten(message, _LONGEST_ERROR))
        self.reason = reason
        self.status = status
        self.code = code
        self.param = param and shorten(param, _LONGEST_ERROR)


class EpisodeOver(ApiError):
    """The refusal of every request after an episode's end. Its status is one that clients do not retry."""

    def __init__(self) -> None:
        super().__init__("The episode is over.", reason="over", code="episode_over")


class ContextFull(ApiError):
    """The refusal of a request that does not fit the context. Each API words it as its clients expect."""

    def __init__(self, tokens: int, context: int) -> None:
        super().__init__(
            f"This model's maximum context length is {context} tokens. However, your messages resulted in {tokens} "
            "tokens. Please reduce the length of the messages.",
            reason="context_full",
            code="context_length_exceeded",
            param="messages",
        )
        self.tokens = tokens
        self.context = context


def custom_call(call_id: str, name: str, text: str) -> ToolCall:
    """Returns the call of a tool that takes free text."""
    return tool_call(call_id, name, json.dumps({"input": text}, ensure_ascii=False))


def unsupported(param: str, detail: str = "") -> ApiError:
    message = f"{param}{detail} is not supported in training."
    return ApiError(message, reason="unsupported", code="unsupported_parameter", param=param)

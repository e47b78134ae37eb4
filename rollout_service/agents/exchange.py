"""One request of an agent and its reply, whichever API they are written in."""

from dataclasses import dataclass, field
from typing import Literal

from rollout_service.errors import shorten
from rollout_service.model.tools import Tool, ToolCall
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


@dataclass(slots=True, kw_only=True)
class ChatRequest:
    """Its messages are in the form of OpenAI's chat API, with no other keys than ours. See `content_of`."""

    messages: list[Message]
    tools: list[Tool]
    may_call: bool  # whether the agent takes tool calls in the reply
    max_tokens: int | None
    stream: bool
    stop: list[str] = field(default_factory=list)
    # The Responses API's: a system message that a later request does not inherit, and the reply to go on from.
    instructions: str = ""
    previous_id: str | None = None
    is_retry: bool = False  # by the client's own word


@dataclass(slots=True, kw_only=True)
class ChatReply:
    id: str
    content: str
    reasoning: str
    calls: list[ToolCall]
    finish: Literal["end", "calls", "length", "stop_string"]
    stop_string: str | None
    prompt_tokens: int
    tokens: int


class ApiError(Exception):
    """What an agent is told in place of a reply. `reason` is a label for metrics."""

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
    """The answer to every request after an episode's end. Its status is one that clients do not retry."""

    def __init__(self) -> None:
        super().__init__("The episode is over.", reason="over", code="episode_over")


class ContextFull(ApiError):
    """Agents know it by each API's own words."""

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


def unsupported(param: str, detail: str = "") -> ApiError:
    message = f"{param}{detail} is not supported in training."
    return ApiError(message, reason="unsupported", code="unsupported_parameter", param=param)

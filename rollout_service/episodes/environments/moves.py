"""What passes between a worker and an environment's process."""

from typing import Literal

from msgspec import Struct

from rollout_service.core.messages import EpisodeError
from rollout_service.model.tools import Tool, ToolCall
from rollout_service.records import Message
from rollout_service.rewards.forms.form import Scores
from rollout_service.sandbox.workspace import WorkspaceSpec


class Move(Struct, array_like=True):
    """A call of one method of an episode's instance. The last is `check`: has the episode left code that hangs?"""

    episode: int
    kind: Literal["start", "step", "close", "check"]
    completion: str = ""  # for `step`
    calls: list[ToolCall] = []  # for `step`
    seed: int = 0  # for `start`
    workspace: WorkspaceSpec | None = None  # for `start`


class Opening(Struct):
    """The answer to `start`."""

    messages: str | list[Message]
    tools: list[Tool]
    as_the_row: bool  # whether both are the row's own, which the group has as tokens
    wants_calls: bool  # whether turns are to be parsed


class Reaction(Struct):
    """The answer to `step`: the next messages, or none at the end."""

    messages: str | list[Message] | None = None
    reward: float | None = None  # given with the messages
    scores: Scores | None = None  # given at the end
    error: EpisodeError | None = None  # what ended the episode in place of those

"""The messages between a worker and the processes that run a reward function."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rollout_service.records import Ids, Message
from rollout_service.wire import AnswerType, Row, decode_row

# The fields of a `RewardSample` that may be large, each with its value for a function that does not read it.
_SENT_ON_DEMAND: dict[str, Any] = {
    "tensors": {},
    **dict.fromkeys(("prompt_ids", "response_ids", "tagged", "messages", "replies", "response")),
}


class RewardTraits(Struct):
    """What a reward function needs, as read from its parameters. A worker sends it nothing else."""

    needs_answer: bool = False  # so a prompt without one is refused at the start
    whole_group: bool = False  # it scores all of a group's samples in one call
    wants_row: bool = True
    wants_prompt: bool = False
    sample_fields: tuple[str, ...] = ()  # it must name any that it reads of those in `_SENT_ON_DEMAND`
    concurrency: int | None = None  # the most calls at once, in the whole run


class EpisodeTokens(Struct, array_like=True):
    """The number of tokens that the model sampled over an episode's turns, and the most that it was allowed."""

    sampled: int
    limit: int


class RewardSample(Struct, array_like=True):
    """One sample as it is sent to a reward's process. Arrays are left out unless the function takes them."""

    completion: str
    finish_reason: str
    version: int = 0
    prompt_ids: Ids | None = None
    response_ids: Ids | None = None
    tensors: dict[str, Any] = {}
    tagged: str | None = None  # the completion with its special-token tags kept, if it has any
    episode_tokens: EpisodeTokens | None = None  # None for a single turn
    # The sampling settings, if an engine made the sample.
    max_new_tokens: int | None = None
    temperature: float | None = None
    # These are set for an episode. For a single turn, the reward's process makes `messages` from the row.
    turns: int | None = None
    messages: list[Message] | None = None
    replies: list[Message] | None = None  # the messages from the model's first turn on
    response: str | None = None  # the text of `response_ids`, with what was said between the turns

    @property
    def whole_completion(self) -> str:
        """The text that other frameworks give a reward, which in an episode is more than the last turn."""
        return self.completion if self.response is None else self.response

    def with_only(self, fields: tuple[str, ...]) -> "RewardSample":
        """Returns the sample without its large fields, except for these."""
        return replace(self, **{name: empty for name, empty in _SENT_ON_DEMAND.items() if name not in fields})


class RewardCall(Struct, array_like=True):
    """Samples of one prompt, to be scored."""

    row: bytes  # JSON of a `wire.Row`
    source: str  # the label of its prompt set or evaluation
    samples: list[RewardSample]
    answer_type: AnswerType = AnswerType.UNCHANGED
    rendered: str | None = None  # the prompt as the model saw it, for `prompt_as: rendered`
    system_prompt: str | None = None  # of its set, for `messages` and `prompt_as: messages`

    def row_for_peers(self) -> Row:
        """Decodes the row for another framework's reward function, which expects a numeric answer as a number."""
        row = decode_row(self.row)
        row.answer = self.answer_type.restore(row.answer)
        return row

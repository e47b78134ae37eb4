"""What passes between a worker and a reward's process."""

from typing import Any

from msgspec import Struct

from rollout_service.records import Ids, Message
from rollout_service.wire import AnswerType, Row, decode_row


class RewardTraits(Struct):
    """What a reward function's parameters say of it. A worker sends only what the function wants."""

    needs_answer: bool = False  # so a prompt without one is refused at the start
    whole_group: bool = False  # it scores all of a group's samples in one call
    wants_row: bool = True
    wants_prompt: bool = False
    wants_ids: bool = False
    wants_tensors: bool = False
    wants_tagged: bool = False
    wants_messages: bool = False
    wants_replies: bool = False
    wants_response: bool = False
    concurrency: int | None = None  # the most calls at once, in the whole run


class EpisodeTokens(Struct, array_like=True):
    """How many the model made in all its turns, and how many it could have."""

    sampled: int
    limit: int


class RewardSample(Struct, array_like=True):
    """One sample, for a reward. Arrays are left out unless the function takes them."""

    completion: str
    finish_reason: str
    version: int = 0
    prompt_ids: Ids | None = None
    response_ids: Ids | None = None
    tensors: dict[str, Any] = {}
    tagged: str | None = None  # the completion with the tags that it lacks, if any
    episode_tokens: EpisodeTokens | None = None  # None for a single turn
    # What it was made with, if an engine made it.
    max_new_tokens: int | None = None
    temperature: float | None = None
    # An episode's. For a single turn, the reward's process makes `messages` from the row.
    turns: int | None = None
    messages: list[Message] | None = None
    replies: list[Message] | None = None  # the messages from the model's first turn on
    response: str | None = None  # the text of `response_ids`, with what was said between the turns

    @property
    def whole_completion(self) -> str:
        """The text that other frameworks give a reward, which in an episode is more than the last turn."""
        return self.completion if self.response is None else self.response


class RewardCall(Struct, array_like=True):
    """Samples of one prompt, to be scored."""

    row: bytes  # JSON of a `wire.Row`
    source: str  # the label of its prompt set or evaluation
    samples: list[RewardSample]
    answer_type: AnswerType = AnswerType.UNCHANGED
    rendered: str | None = None  # the prompt as the model saw it, for `prompt_as: rendered`
    system_prompt: str | None = None  # of its set, for `messages` and `prompt_as: messages`

    def row_for_peers(self) -> Row:
        """Other frameworks give a numeric answer as a number."""
        row = decode_row(self.row)
        row.answer = self.answer_type.restore(row.answer)
        return row

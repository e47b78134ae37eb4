"""The messages to and from a worker that carry tokens, which the core never sees."""

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec import Raw, Struct

from rollout_service.config.schema import Config
from rollout_service.core.messages import Abort, Generate, Recall
from rollout_service.records import Ids
from rollout_service.rewards.calls import RewardCall, RewardSample
from rollout_service.wire import AnswerType

if TYPE_CHECKING:  # a worker needs no readers of files
    from rollout_service.prompts.prompt_set import PromptSet


class Prompt(Struct, array_like=True, tag=2):
    """A group's row and prompt tokens. It holds for each `Generate` after it, so a row is sent only once."""

    ids: Ids
    row: bytes
    source: str
    answer_type: AnswerType = AnswerType.UNCHANGED
    rendered: str | None = None  # only if a reward's `prompt_as` needs it
    system_prompt: str | None = None
    # None if the model is shown no images. A worker may not see the files, so this has them, by the row's own paths.
    image_files: dict[str, bytes] | None = None

    def reward_call(self, samples: list[RewardSample]) -> RewardCall:
        return RewardCall(
            row=self.row,
            source=self.source,
            samples=samples,
            answer_type=self.answer_type,
            rendered=self.rendered,
            system_prompt=self.system_prompt,
        )


def prompt_of(prompts: "PromptSet", row: int, config: Config) -> Prompt:
    source = prompts.table.source_of(row)
    forms = {entry.prompt_as for entry in config.rewards if entry.applies_to(source.label)}
    return Prompt(
        ids=prompts.ids(row),
        row=prompts.table.row(row),
        source=source.label,
        answer_type=prompts.answer_type(row),
        rendered=prompts.text(row) if "rendered" in forms else None,
        system_prompt=source.system_prompt,
        image_files=prompts.image_files(row),
    )


WorkerMessage = Prompt | Generate | Abort | Recall  # their tags must differ


@dataclass(slots=True)
class RowImages:
    """A row's images, both as the row gives them and as pairs of content and key."""

    given: list[object]
    contents: list[tuple[bytes, bytes]]
    for_players: asyncio.Future[bytes] | None = None


@dataclass(slots=True)
class GenerateRequest:
    """The core's command to generate samples, together with their prompt."""

    generate: Generate
    prompt: Prompt
    row_images: asyncio.Future[RowImages] | None = None  # which its samples share


class Payload(Struct, array_like=True):
    """An encoded `Sample`, on its way to the queue."""

    group_id: int
    attempt: int
    sample: Raw
    held_out: tuple[str, int] | None = None  # the evaluation and its row, since their groups have no id
    images: dict[bytes, bytes] = {}  # by key: those of its own that its worker has not yet sent for the group

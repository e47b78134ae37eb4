"""The messages to and from a worker that have tokens in them, and so are not the core's."""

from dataclasses import dataclass

from msgspec import Raw, Struct

from rollout_service.core.messages import Abort, Generate, Recall
from rollout_service.records import Ids


class Prompt(Struct, array_like=True, tag=2):
    """For each `Generate` that follows it, so that a group that is sent in parts has its row sent once."""

    ids: Ids
    row: bytes
    source: str


WorkerMessage = Prompt | Generate | Abort | Recall  # their tags must differ


@dataclass(slots=True)
class GenerateRequest:
    """What the core asked for, with its prompt."""

    generate: Generate
    prompt: Prompt


class Payload(Struct, array_like=True):
    """An encoded `Sample`, on its way to the queue."""

    group_id: int
    request: int
    sample: Raw
    held_out: tuple[str, int] | None = None  # the evaluation and its row, since their groups have no id

"""What the assembler and the workers tell each other about samples."""

from typing import Literal

from msgspec import Struct

from rollout_service.records import FinishReason


class Weights(Struct, frozen=True):
    """One version of the model. `fingerprint` tells whether a folder still holds it, or names the transfer or label."""

    version: int
    lineage: int = 0
    origin: Literal["model", "folder", "tensors", "label"] = "model"
    path: str | None = None
    fingerprint: str = ""


class Generate(Struct, array_like=True, tag=0):
    """Make samples of one prompt, on these weights or newer ones of the same lineage."""

    group_id: int
    row: int
    evaluation: str | None
    lineage: int
    least_version: int
    seeds: dict[int, int]  # by request


class Abort(Struct, array_like=True, tag=1):
    request: int


class Generated(Struct, array_like=True, tag=0):
    """The sample has left its engine slot, and waits for its reward or its environment."""

    request: int


class Scored(Struct, array_like=True, tag=1):
    """All that the assembler learns of a sample. The tokens go straight to the queue."""

    request: int
    reward: float
    scores: dict[str, float]
    finish_reason: FinishReason
    tokens: int
    loss_tokens: int
    oldest_version: int
    excerpt: str
    stored_bytes: int = 0
    reward_seconds: float = 0.0


class RowFailed(Struct, array_like=True, tag=2):
    """The fault lies with the prompt or its reward, so another engine would do no better."""

    request: int
    reason: Literal["reward", "environment", "refused"]
    cause: str


class Faulted(Struct, array_like=True, tag=3):
    """An engine that otherwise works did not produce the sample."""

    request: int
    cause: str


class Progressed(Struct, array_like=True, tag=4):
    """A sample that is still open has gained tokens."""


class Resumed(Struct, array_like=True, tag=5):
    """The episode needs a slot again, for its next turn."""

    request: int


SampleEvent = Generated | Scored | RowFailed | Faulted | Progressed | Resumed

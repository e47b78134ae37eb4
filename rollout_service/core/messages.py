"""What the assembler and the workers tell each other about samples."""

from typing import Literal

from msgspec import Struct

from rollout_service.records import FinishReason

PauseMode = Literal["hold", "release"]  # release: the engine gives up its GPU memory too


class Weights(Struct, frozen=True):
    """One version of the model. `fingerprint` tells whether a folder still holds it, or names the transfer or label."""

    version: int
    lineage: int = 0
    origin: Literal["model", "folder", "tensors", "label"] = "model"
    path: str | None = None
    fingerprint: str = ""


class EngineInfo(Struct):
    """What a worker reports once its engine answers."""

    capacity: int
    loaded_weights: Weights | None
    paused: PauseMode | None = None
    context: int | None = None
    ranks: int = 1
    device: str = "cpu"
    memory: int | None = None  # for its KV cache, in tokens


class Generate(Struct, array_like=True, tag=0):
    """Make samples of one prompt, on these weights or newer ones of the same lineage."""

    group_id: int
    row: int
    evaluation: str | None
    lineage: int
    least_version: int
    seeds: dict[int, int]  # by request
    begun: dict[int, bytes] = {}  # what another engine has made of them, as `Recalled` gave it


class Abort(Struct, array_like=True, tag=1):
    request: int


class Recall(Struct, array_like=True, tag=3):
    """Stop making the sample, and hand back its tokens so far."""

    request: int


class Reading(Struct):
    """What an engine says that it is doing."""

    running: int
    waiting: int
    used_tokens: int
    steps: float = 0  # of prefill and decoding, ever, if it counts them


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


class Gauges(Struct, array_like=True, tag=4):
    """How the engine is doing, as of the events before this one."""

    places: int  # samples that it could run now
    speed: float = 0.0  # tokens a second for each sample; 0 while that is unknown
    memory_use: float | None = None  # the share of its KV memory
    progressed: bool = False  # whether it has made tokens since the last one


class Resumed(Struct, array_like=True, tag=5):
    """The episode needs a slot again, for its next turn."""

    request: int


class Recalled(Struct, array_like=True, tag=6):
    """`begun` is the response so far, which only workers read. It is empty if there is none."""

    request: int
    begun: bytes


SampleEvent = Generated | Scored | RowFailed | Faulted | Gauges | Resumed | Recalled

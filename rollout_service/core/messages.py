"""The messages between the assembler and the workers, about samples and about weights.

The assembler sends `Generate`, `Abort` and `Recall`. An attempt is one sample's stay at one worker, and a sample that
is run again or moved has a new one. For each attempt, the worker reports:

    Generated                  after each turn
    Resumed                    before each turn but the first
    then one of these          Scored, RowFailed, Faulted or Recalled

After an `Abort`, or a `RowFailed` for any sample of the group, it need report nothing more, and what it does is
ignored. `Gauges` and `RequestsRefused` are about no single attempt.

The `array_like` messages travel as arrays, so their tags and the order of their fields are fixed.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from rollout_service.protocol import NcclSetup, Rendezvous, TensorSpec
from rollout_service.records import ERROR_NOTE, FinishReason

PauseMode = Literal["hold", "release"]  # both stop generation; with release, the engine gives up its GPU memory too
NO_CHANGE = "no change"  # the digest of a LoRA adapter that adds nothing, as a new one does


class Adapter(Struct, frozen=True):
    """A LoRA adapter on top of full weights, as the journal stores it."""

    name: str  # of the run's own copy
    base_version: int  # the version of those full weights


class Weights(Struct, frozen=True):
    """The identity of one version of the model, as the journal stores it. Weights are the same if every field is."""

    version: int  # the number of batches that they were trained on
    lineage: int = 0  # the number of rewinds before them, since a rewind uses versions again
    # The config's model, a checkpoint, a broadcast from the trainer, or a name for what someone else has loaded.
    origin: Literal["model", "folder", "tensors", "label"] = "model"
    path: str | None = None  # of a folder
    fingerprint: str = ""  # tells whether a folder still has them, or names the transfer or the label
    partial: bool = False  # whether an optional part is left out, for which the starting model's stands in
    adapter: Adapter | None = None  # with one, the four fields above describe the full weights under it

    @property
    def base(self) -> "Weights":
        """The full weights, without any adapter."""
        return replace(self, version=self.adapter.base_version, adapter=None) if self.adapter else self


def digests_differ(one: str, other: str) -> bool:
    """Returns whether two digests are known to be of different weights. `weights/format/layout.py` makes them.

    A digest is empty if it is unknown. Otherwise it has one part, and after a colon a finer one if the weights allow.
    """
    if not one or not other:
        return False
    return any(mine != theirs for mine, theirs in zip(one.split(":"), other.split(":"), strict=False))


class EngineInfo(Struct):
    """An engine's size, state and abilities, which its worker reports once it has connected."""

    capacity: int  # its slots: the most requests that it is sent at once
    loaded_weights: Weights | None  # None if they are unknown
    paused: PauseMode | None = None  # it may have been paused under an earlier assembler
    context: int | None = None  # the most tokens that it takes as input, if it says
    ranks: int = 1  # its processes that take part in a broadcast of weights
    device: str = "cpu"  # the kind that it runs on
    memory: int | None = None  # for its KV cache, in tokens, if it says
    no_tensors: str | None = None  # why it cannot take weights as tensors
    nccl: NcclSetup | None = None  # if the service has started it on GPUs
    no_nccl: str | None = None  # why it can take tensors only by gloo


class TransferRole(Struct, frozen=True, kw_only=True):
    """The first step of a transfer: an engine's part in the broadcast that is to come."""

    rendezvous: Rendezvous | None  # None if it is in the process group already
    rank: int  # the first of its GPUs'
    world_size: int
    weights: Weights


class TransferBucket(Struct, frozen=True):
    """A middle step of a transfer: the tensors that the trainer is broadcasting now."""

    tensors: list[TensorSpec]
    weights: Weights


class TransferEnd(Struct, frozen=True):
    """The last step of a transfer, after which an engine uses the new weights."""

    weights: Weights | None  # None if the transfer broke off


TransferStep = TransferRole | TransferBucket | TransferEnd


class Generate(Struct, array_like=True, tag=0):
    """Asks a worker to make and score samples of one prompt. A group may be split over messages and workers."""

    group_id: int  # the lowest has priority; -1 for an evaluation
    row: int  # in the training prompts, or in the evaluation's
    evaluation: str | None  # the name of the held-out set, or None for training
    lineage: int  # the samples must wait for weights of this lineage,
    least_version: int  # and of this version or a newer one
    seeds: dict[int, int]  # by attempt, one for each sample
    begun: dict[int, bytes] = {}  # by attempt: what another engine has made of it, as `Recalled` gave it
    max_new_tokens: int | None = None  # in place of its set's


class Abort(Struct, array_like=True, tag=1):
    """Asks a worker to drop a sample. The attempt may have ended already."""

    attempt: int


class Recall(Struct, array_like=True, tag=3):
    """Asks a worker to stop making a sample and hand back its tokens so far. It may be repeated, or come too late."""

    attempt: int


class EngineLoad(Struct):
    """An engine's own report of its load. Only its worker reads it, to schedule samples and to notice a hang."""

    running: int  # requests, those of other clients included
    waiting: int  # requests in its own backlog
    used_tokens: int  # of its KV memory
    steps: float = 0  # of prefill and decoding, ever, if it counts them


class Generated(Struct, array_like=True, tag=0):
    """Reports that a sample has left its engine slot, and waits for its reward or its environment."""

    attempt: int
    tokens: int = 0  # made since its last such event


ErrorCause = Literal["timeout", "exception", "exit", "crash", "unusable", "verify_timeout", "reward_timeout"]
ERROR_CAUSES: tuple[ErrorCause, ...] = get_args(ErrorCause)


class EpisodeError(Struct, array_like=True, frozen=True):
    """An error in an episode after the model's first turn. The sample stays in its group, and is scored."""

    cause: ErrorCause
    message: str  # a clause, such as "the agent raised ValueError: ..."
    trace: str = ""  # the traceback, or the end of a command's output


class Scored(Struct, array_like=True, tag=1):
    """Reports a finished sample's scores, lengths and version to the assembler. The tokens go straight to the queue."""

    attempt: int
    reward: float  # the total, from which its advantage is computed
    scores: dict[str, float]  # by name, for the filters
    finish_reason: FinishReason
    tokens: int  # the length of the response
    loss_tokens: int  # those of them that the loss mask keeps
    oldest_version: int  # of the weights that made any of them
    excerpt: str  # the two ends of the text, for errors
    stored_bytes: int = 0  # what the queue holds for it
    reward_seconds: float = 0.0  # how long scoring took
    sequences: int = 1
    malformed_calls: int = 0  # turns with a tool call that could not be read
    turns: int = 1
    sampled_tokens: int = 0  # those that the model made
    surprisal: float = 0.0  # minus the sum of their log-probs
    advantage: float = 0.0  # the core sets it, once the group is complete
    error: EpisodeError | None = None
    # These two are by a score's name. They are None when empty, which spares each plain sample two dicts.
    missing: dict[str, float] | None = None  # the coefficients of the scores that it never got
    unanswered: dict[str, str] | None = None  # how a reward hung or crashed. On all of a group, that fails the group
    # The rest lets a built-in filter read this as it does a `Sample`. Only users' code gives advantages by turn.
    turn_advantages: ClassVar[Sequence[float]] = ()

    @property
    def notes(self) -> tuple[str, ...]:
        """The name of the note that the sample has for its error, if any."""
        return (ERROR_NOTE,) if self.error else ()


def never_answered(unanswered: Iterable[Mapping[str, str] | None]) -> str | None:
    """Returns the failure of a reward that hung or crashed on every one of the samples, or None if none did.

    No single completion is to blame for such a failure. `unanswered` has each sample's failures, by reward.
    """
    common: Mapping[str, str] | None = None
    for causes in unanswered:
        if not causes:
            return None
        common = causes if common is None else {name: cause for name, cause in common.items() if name in causes}
    return next(iter(common.values())) if common else None


class Revision(Struct, array_like=True):
    """A change to a stored sample's reward or advantages, decided once its group is complete. The queue applies it."""

    reward: float
    scores: dict[str, float] = {}  # those that have changed
    turn_advantages: list[float] = []


class RowFailed(Struct, array_like=True, tag=2):
    """Reports a failure of the prompt, of users' code or of the worker's machine. The whole group fails."""

    attempt: int
    reason: Literal["reward", "environment", "agent", "refused", "machine"]
    cause: str  # for people to read


class Faulted(Struct, array_like=True, tag=3):
    """Reports that a working engine failed on one sample, which is run again, on another engine if there is one."""

    attempt: int
    cause: str  # for people to read


class Gauges(Struct, array_like=True, tag=4):
    """Reports the engine's room, speed and memory use, as of the events before this one."""

    room: int  # samples that it could run now, with those that it does; at least 1
    speed: float = 0.0  # tokens a second for each sample; 0 while that is unknown
    memory_use: float | None = None  # the share of its KV memory that is in use, if it says
    progressed: bool = False  # whether it has made tokens since the last one, so that a long sample is no stall


class Resumed(Struct, array_like=True, tag=5):
    """Reports that an episode needs a slot again, for its next turn."""

    attempt: int


class Recalled(Struct, array_like=True, tag=6):
    """Hands a sample back in answer to `Recall`. It goes on elsewhere, as a new attempt."""

    attempt: int
    begun: bytes  # the response so far, which only workers read; empty if there is none


class RequestsRefused(Struct, array_like=True, tag=7):
    """Counts the agents' requests that the chat routes have refused since the worker's last report."""

    by_reason: dict[str, int]


SampleEvent = Generated | Scored | RowFailed | Faulted | Gauges | Resumed | Recalled | RequestsRefused

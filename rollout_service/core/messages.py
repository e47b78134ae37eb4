"""What the assembler and the workers tell each other about samples.

The assembler sends `Generate`, `Abort` and `Recall`. A request is one sample's stay at one worker, and a sample that is
run again or moved has a new one. For each request, the worker reports:

    Generated                  after each turn
    Resumed                    before each turn but the first
    then one of these          Scored, RowFailed, Faulted or Recalled

After an `Abort`, or a `RowFailed` for any sample of the group, it need report nothing more, and what it does is
ignored. `Gauges` and `RequestsRefused` are about no one request.

The `array_like` messages travel as arrays, so their tags and the order of their fields are fixed.
"""

from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from rollout_service.protocol import NcclSetup, Rendezvous
from rollout_service.records import FinishReason

PauseMode = Literal["hold", "release"]  # both stop generation; with release, the engine gives up its GPU memory too


class Adapter(Struct, frozen=True):
    """A LoRA adapter on top of full weights. It is journalled."""

    name: str  # of the run's own copy
    base_version: int  # the version of those full weights


class Weights(Struct, frozen=True):
    """One version of the model. Two engines have the same weights only if every field is equal. It is journalled."""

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


class EngineInfo(Struct):
    """What a worker reports once its engine answers."""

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
    transport: str = "torch"  # how tensors reach it: by torch.distributed, or by the named kind's own communicator


class TransferRole(Struct, frozen=True, kw_only=True):
    """An engine's part in a broadcast of weights."""

    rendezvous: Rendezvous | None  # None if it is in the process group already
    rank: int  # the first of its GPUs'
    world_size: int
    weights: Weights


class Generate(Struct, array_like=True, tag=0):
    """Make and score samples of one prompt. A group may come in several of these, and at several workers."""

    group_id: int  # the lowest is due first; -1 for an evaluation
    row: int  # in the training prompts, or in the evaluation's
    evaluation: str | None  # the name of the held-out set, or None for training
    lineage: int  # the samples must wait for weights of this lineage,
    least_version: int  # and of this version or a newer one
    seeds: dict[int, int]  # by request, one for each sample
    begun: dict[int, bytes] = {}  # by request: what another engine has made of it, as `Recalled` gave it
    max_new_tokens: int | None = None  # in place of its set's


class Abort(Struct, array_like=True, tag=1):
    """Drop the sample. The request may have ended already."""

    request: int


class Recall(Struct, array_like=True, tag=3):
    """Stop making the sample, and hand back its tokens so far. It may be repeated, or come too late."""

    request: int


class EngineLoad(Struct):
    """What an engine says that it is doing. It stays at the worker, for `Scheduler` and `Progress`."""

    running: int  # requests, those of other clients included
    waiting: int  # requests in its own backlog
    used_tokens: int  # of its KV memory
    steps: float = 0  # of prefill and decoding, ever, if it counts them


class Generated(Struct, array_like=True, tag=0):
    """The sample has left its engine slot, and waits for its reward or its environment."""

    request: int
    tokens: int = 0  # made since its last such event


ErrorCause = Literal["timeout", "exception", "exit", "crash", "unusable", "verify_timeout", "reward_timeout"]
ERROR_CAUSES: tuple[ErrorCause, ...] = get_args(ErrorCause)


class EpisodeError(Struct, array_like=True, frozen=True):
    """What went wrong in a sample after the model had had a turn. The sample stays in its group, and is scored."""

    cause: ErrorCause
    message: str  # a clause, such as "the agent raised ValueError: ..."
    trace: str = ""  # the traceback, or the end of a command's output


class Scored(Struct, array_like=True, tag=1):
    """All that the assembler learns of a finished sample. The tokens go straight to the queue."""

    request: int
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
    advantage: float | None = None  # not the worker's: what the user's function has made of the group
    error: EpisodeError | None = None
    # These two are by a score's name. They are None when empty, which spares each plain sample two dicts.
    missing: dict[str, float] | None = None  # the weights of the scores that it never got
    unanswered: dict[str, str] | None = None  # how a reward hung or crashed. On all of a group, that fails the group


class Revision(Struct, array_like=True):
    """What a sample's whole group has decided about it, after the worker encoded it. The queue writes it in."""

    reward: float
    scores: dict[str, float] = {}  # those that have changed
    turn_advantages: list[float] = []


class RowFailed(Struct, array_like=True, tag=2):
    """The prompt, its reward or the worker's machine is at fault, and not the engine. The whole group fails."""

    request: int
    reason: Literal["reward", "environment", "agent", "refused", "machine"]
    cause: str  # for people to read


class Faulted(Struct, array_like=True, tag=3):
    """An engine that otherwise works did not produce the sample. It is run again, on another if there is one."""

    request: int
    cause: str  # for people to read


class Gauges(Struct, array_like=True, tag=4):
    """How the engine is doing, as of the events before this one."""

    places: int  # samples that it could run now, with those that it does; at least 1
    speed: float = 0.0  # tokens a second for each sample; 0 while that is unknown
    memory_use: float | None = None  # the share of its KV memory that is in use, if it says
    progressed: bool = False  # whether it has made tokens since the last one, so that a long sample is no stall


class Resumed(Struct, array_like=True, tag=5):
    """The episode needs a slot again, for its next turn."""

    request: int


class Recalled(Struct, array_like=True, tag=6):
    """The answer to `Recall`. The sample goes on elsewhere, as a new request."""

    request: int
    begun: bytes  # the response so far, which only workers read; empty if there is none


class RequestsRefused(Struct, array_like=True, tag=7):
    """Counts the agents' requests that the chat routes have refused since the worker's last report."""

    by_reason: dict[str, int]


SampleEvent = Generated | Scored | RowFailed | Faulted | Gauges | Resumed | Recalled | RequestsRefused

"""What the core asks of the actor around it. A ledger entry is a command too: it is to be journalled."""

from dataclasses import dataclass, field

from rollout_service.core.ledger import AnyEntry
from rollout_service.core.messages import Abort, EngineInfo, Generate, PauseMode, Recall, Revision, Weights
from rollout_service.errors import RolloutError
from rollout_service.records import Evaluation


@dataclass(slots=True)
class Send:
    """Pass the message to the engine's worker."""

    engine: int
    message: Generate | Abort | Recall


@dataclass(slots=True)
class Relay:
    """These samples cannot leave their worker, which is to have other engines make their tokens."""

    engine: int
    hosts: dict[int, int | None]  # by request. None: its own engine again


@dataclass(slots=True)
class Assemble:
    """Join the samples that the queue holds for these requests into a group."""

    group_id: int
    ticket: int
    requests: list[int]  # in the order of the group's samples
    advantages: list[float]
    rejected_for: str | None = None
    kept: bool = True  # whether it is for the trainer, as a filler is although it was rejected
    revisions: dict[int, Revision] = field(default_factory=dict)  # by request


@dataclass(slots=True)
class Judge:
    """Run the advantage and the filters, where they have users' code in them. It is answered by `Judged`."""

    group: Assemble


@dataclass(slots=True)
class ConnectTeacher:
    """Start this server of a teacher, or reach it. It is answered by `TeacherConnected`."""

    server: int


@dataclass(slots=True)
class ScoreTokens:
    """Have the server add its log-probs to the samples that the queue holds. It is answered by `TokensScored`."""

    server: int
    group: Assemble


@dataclass(slots=True, kw_only=True)
class RecordFailure:
    """For the history: the group has failed, with whichever of its samples the queue holds."""

    group_id: int
    ticket: int
    reason: str
    cause: str
    revisions: dict[int, Revision] = field(default_factory=dict)  # by request


@dataclass(slots=True, kw_only=True)
class RecordHeldOut:
    """For the history: a group of an evaluation has been scored, or has failed with this cause."""

    evaluation: str
    weights: Weights
    row: int
    requests: list[int]  # of its samples, as far as they were sent
    reason: str | None
    cause: str | None
    first: bool  # of its round, so that what is left of an abandoned one can go
    last: bool
    revisions: dict[int, Revision] = field(default_factory=dict)  # by request


@dataclass(slots=True)
class RecordEvaluation:
    """A round of an evaluation has ended. If no prompt could be scored, its `mean_reward` is NaN."""

    result: Evaluation
    lineage: int


@dataclass(slots=True)
class Connect:
    """Start the engine, or reach it. It is answered by `EngineConnected`."""

    engine: int


@dataclass(slots=True)
class Load:
    """Have the engine take these weights. It is answered by `EngineAnswered`."""

    engine: int
    weights: Weights


@dataclass(slots=True)
class BeginTransfer:
    """Have these engines receive the trainer's tensors. Each is answered for by an `EngineAnswered`."""

    engines: dict[int, EngineInfo]
    weights: Weights


@dataclass(slots=True)
class SetPause:
    """Pause the engine, or with None, resume it. It is answered by `EngineAnswered`."""

    engine: int
    mode: PauseMode | None


@dataclass(slots=True)
class Retire:
    """The engine has been drained, and is no longer part of the run."""

    engine: int


@dataclass(slots=True)
class Reply:
    """End a trainer's call, once the entries before it are durable."""

    call: str
    result: object | RolloutError = None


@dataclass(slots=True)
class Warn:
    """Write this to the log."""

    text: str


_ForAnEngine = Send | Relay | Connect | Load | BeginTransfer | SetPause | Retire
ForTheHistory = RecordFailure | RecordHeldOut
_ToBeStored = AnyEntry | RecordEvaluation | ForTheHistory
Command = _ToBeStored | _ForAnEngine | Assemble | Judge | ConnectTeacher | ScoreTokens | Reply | Warn
